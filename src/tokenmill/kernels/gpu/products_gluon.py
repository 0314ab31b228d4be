"""The products of quantized weights and of experts, wherever a kernel in Gluon is the quickest."""

from torch import Tensor

from tokenmill.kernels.gpu import experts, few_rows, narrow, quantized, stream, unpacking_hopper, wide_hopper
from tokenmill.kernels.gpu.choice import Product, choose_product
from tokenmill.kernels.gpu.layers import activate
from tokenmill.kernels.gpu.rounding import Rounded, aligned_rows, new_rounded, round_groups
from tokenmill.kernels.gpu.sorting import place_pairs, sorted_into_tiles, spread_rows
from tokenmill.kernels.routing import NO_BIASES, Assignment, Biases
from tokenmill.kernels.twins.layers import Activation
from tokenmill.kernels.weights import QuantizedWeight, Weight

# These take 16-bit inputs, and can apply a gated activation.
_FOR_FEW_ROWS = {
    Product.FEW_ROWS: few_rows.multiply,
    Product.STREAM: stream.multiply,
    Product.NARROW: narrow.multiply,
    Product.UNPACKING: unpacking_hopper.multiply,
}


def quantized_linear(x: Tensor, weight: QuantizedWeight, bias: Tensor | None = None) -> Tensor:
    product = choose_product(x, weight, in_gluon=True)
    if product in _FOR_FEW_ROWS:
        return _FOR_FEW_ROWS[product](quantized.in_stored_order(x, weight), weight, bias)
    if product is not Product.WIDE:
        return quantized.multiply(product, x, weight, bias)
    out = _multiply_wide(round_groups(x, aligned_rows(len(x))), weight, x)
    return out if bias is None else out.add_(bias)


def quantized_mlp(x: Tensor, gate_and_up: QuantizedWeight, down: QuantizedWeight, activation: Activation) -> Tensor:
    first = choose_product(x, gate_and_up, in_gluon=True)
    second = choose_product(x, down, in_gluon=True)
    if first in _FOR_FEW_ROWS:
        inner = _FOR_FEW_ROWS[first](quantized.in_stored_order(x, gate_and_up), gate_and_up, None, activation)
        return quantized_linear(inner, down)
    if first is Product.WIDE and second in (Product.WIDE, Product.CUBLAS_FP8) and down.scales.shape[1] > 1:
        num_rows = aligned_rows(len(x))
        rounded = new_rounded(x, num_rows, down.shape[1])
        wide_hopper.multiply(round_groups(x, num_rows), gate_and_up, rounded, activation)
        if second is Product.CUBLAS_FP8:
            return quantized.multiply_by_blocks(rounded, down, x.dtype)[: len(x)]
        return _multiply_wide(rounded, down, x)
    x = quantized_linear(x, gate_and_up)
    if second is Product.WIDE:
        return _multiply_wide(round_groups(x, aligned_rows(len(x)), gate=activation), down, x)
    if second is Product.CUBLAS_FP8:
        return quantized.multiply_in_fp8(x, down, None, activation)
    return quantized_linear(activate(x, activation, is_gated=True), down)


def expert_mlp(
    x: Tensor, gate_and_up: Weight, down: Weight, activation: Activation, assignment: Assignment, shared: Tensor | None,
    biases: Biases = NO_BIASES,
) -> Tensor:  # fmt: skip
    first = choose_product(x, gate_and_up, assignment, in_gluon=True)
    second = choose_product(x, down, assignment, in_gluon=True)
    if first is second is Product.WIDE and type(gate_and_up) is type(down) and biases.gate_and_up is None:
        return _wide_expert_mlp(x, gate_and_up, down, activation, assignment, shared)
    if first is second is Product.NARROW:
        assignment = experts.sorted_if_worthwhile(assignment, narrow.tile_pairs(assignment))
        multiply = narrow.multiply_experts
    elif Product.TILES not in (first, second):
        assignment = sorted_into_tiles(assignment, unpacking_hopper.tile_pairs(assignment))
        multiply = unpacking_hopper.multiply_experts
    else:
        return experts.expert_mlp(x, gate_and_up, down, activation, assignment, shared, biases)
    inner = multiply(x, gate_and_up, biases.gate_and_up, assignment, activation)
    return experts.mix_experts(multiply(inner, down, biases.down, assignment, None), assignment, shared)


def _multiply_wide(rounded: Rounded, weight: QuantizedWeight, like: Tensor) -> Tensor:
    out = like.new_empty(len(like), weight.shape[0])
    wide_hopper.multiply(rounded, weight, out)
    return out


def _wide_expert_mlp(
    x: Tensor, gate_and_up: Weight, down: Weight, activation: Activation, assignment: Assignment, shared: Tensor | None
) -> Tensor:
    """Bulk copies cannot gather rows, so each expert's are first put together."""
    tile_rows = wide_hopper.TILE_ROWS.value
    placement = place_pairs(assignment, tile_rows)
    num_rows = len(placement.tile_experts) * tile_rows
    inputs: Tensor | Rounded
    inner: Tensor | Rounded
    if isinstance(gate_and_up, Tensor):
        inputs = spread_rows(x, num_rows, placement.places)
        inner = x.new_empty(num_rows, down.shape[1])
    else:
        inputs = round_groups(x, num_rows, placement.places)
        inner = new_rounded(x, num_rows, down.shape[1])
    wide_hopper.multiply(inputs, gate_and_up, inner, activation, placement, assignment.num_experts)
    del inputs  # the results can have its memory
    results = x.new_empty(num_rows, x.shape[1])
    wide_hopper.multiply(inner, down, results, None, placement, assignment.num_experts)
    return experts.mix_experts(results, assignment, shared, placement.places)
