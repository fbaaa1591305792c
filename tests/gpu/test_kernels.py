"""The cases that CI runs under Triton's interpreter."""

from tests.torch_backend.elementwise_cases import *  # noqa: F403
from tests.torch_backend.expert_cases import *  # noqa: F403
from tests.torch_backend.filter_cases import *  # noqa: F403
from tests.torch_backend.kernel_cases import *  # noqa: F403
from tests.torch_backend.pair_cases import *  # noqa: F403
