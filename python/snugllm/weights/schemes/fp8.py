"""`quant_method: fp8`: E4M3 weights with a scale per tensor or per block."""

from snugllm.graph.weights import WeightFormat
from snugllm.weights.schemes.row_major import RowMajor
from snugllm.weights.schemes.scheme import Scheme, Settings, UnsupportedError, all_but, block_shape


def parse(settings: Settings) -> Scheme:
    if settings.get("fmt", "e4m3") != "e4m3":
        raise UnsupportedError(f"{settings['fmt']} weights")
    if block := settings.get("weight_block_size"):
        rows, columns = block_shape(block)
        # Despite its name, this scale multiplies.
        form = WeightFormat("fp8", columns)
        storage = RowMajor(form, rows_per_scale=rows, scale_name="weight_scale_inv")
    else:
        storage = RowMajor(WeightFormat("fp8"), rows_per_scale=0)
    skipped = settings.get("ignored_layers") or settings.get("modules_to_not_convert") or []
    return all_but(storage, skipped, ("linear", "encoder"))
