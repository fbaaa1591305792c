import sys

from snugllm.cli import main

sys.exit(main())
