"""The products, wherever a kernel in Gluon is the quickest."""

from torch import Tensor

from tokenmill.kernels.gpu import (
    experts,
    few_rows,
    narrow,
    quantized,
    slim_hopper,
    stream,
    unpacking_hopper,
    wide_hopper,
)
from tokenmill.kernels.gpu import linear as dense
from tokenmill.kernels.gpu.choice import Product, choose_product
from tokenmill.kernels.gpu.layers import activate
from tokenmill.kernels.gpu.rounding import Rounded, aligned_rows, new_rounded, round_groups
from tokenmill.kernels.gpu.sorting import place_pairs, sorted_into_tiles, spread_rows
from tokenmill.kernels.routing import NO_BIASES, Assignment, Biases
from tokenmill.kernels.twins.layers import Activation
from tokenmill.kernels.weights import FP8_BLOCK, Fp8Weight, QuantizedWeight, Weight

# These take 16-bit inputs, and can apply a gated activation.
_FOR_FEW_ROWS = {
    Product.FEW_ROWS: few_rows.multiply,
    Product.STREAM: stream.multiply,
    Product.NARROW: narrow.multiply,
    Product.UNPACKING: unpacking_hopper.multiply,
}
# These take inputs that are rounded to FP8 in groups, and can leave a gated activation in that form.
_FOR_ROUNDED_ROWS = (Product.SLIM, Product.WIDE)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, out: Tensor | None = None) -> Tensor:
    product = choose_product(x, weight, in_gluon=True)
    if product is Product.NARROW:
        return narrow.multiply(x, weight, bias, out=out)
    return dense.multiply(product, x, weight, bias, out)


def quantized_linear(x: Tensor, weight: QuantizedWeight, bias: Tensor | None = None) -> Tensor:
    product = choose_product(x, weight, in_gluon=True)
    if product in _FOR_FEW_ROWS:
        return _FOR_FEW_ROWS[product](quantized.in_stored_order(x, weight), weight, bias)
    if product in _FOR_ROUNDED_ROWS:
        return _multiply_rounded(product, round_groups(x, aligned_rows(len(x))), weight, bias, x)
    return quantized.multiply(product, x, weight, bias)


def quantized_mlp(x: Tensor, gate_and_up: QuantizedWeight, down: QuantizedWeight, activation: Activation) -> Tensor:
    first = choose_product(x, gate_and_up, in_gluon=True)
    second = choose_product(x, down, in_gluon=True)
    if first in _FOR_FEW_ROWS:
        inner = _FOR_FEW_ROWS[first](quantized.in_stored_order(x, gate_and_up), gate_and_up, None, activation)
        return quantized_linear(inner, down)
    takes_groups = second in _FOR_ROUNDED_ROWS or (second is Product.CUBLAS_FP8 and down.scales.shape[1] > 1)
    if not takes_groups:
        x = quantized_linear(x, gate_and_up)
        if second is Product.CUBLAS_FP8:
            return quantized.multiply_in_fp8(x, down, None, activation)
        return quantized_linear(activate(x, activation, is_gated=True), down)
    num_rows = aligned_rows(len(x))
    gates_itself = first is Product.WIDE or (first is Product.SLIM and slim_hopper.suits_gate(x, gate_and_up))
    if gates_itself and _has_whole_halves(gate_and_up, down):
        rounded = new_rounded(x, num_rows, down.shape[1])
        multiply = slim_hopper.multiply if first is Product.SLIM else wide_hopper.multiply
        multiply(round_groups(x, num_rows), gate_and_up, rounded, activation)
    else:
        rounded = round_groups(quantized_linear(x, gate_and_up), num_rows, gate=activation)
    if second is Product.CUBLAS_FP8:
        return quantized.multiply_by_blocks(rounded, down, x.dtype)[: len(x)]
    return _multiply_rounded(second, rounded, down, None, x)


def expert_mlp(
    x: Tensor, gate_and_up: Weight, down: Weight, activation: Activation, assignment: Assignment, shared: Tensor | None,
    biases: Biases = NO_BIASES,
) -> Tensor:  # fmt: skip
    first = choose_product(x, gate_and_up, assignment, in_gluon=True)
    second = choose_product(x, down, assignment, in_gluon=True)
    is_plain = type(gate_and_up) is type(down) and _has_whole_halves(gate_and_up, down) and biases.gate_and_up is None
    if first is second is Product.WIDE and is_plain:
        return _wide_expert_mlp(x, gate_and_up, down, activation, assignment, shared)
    if first is second is Product.SLIM and is_plain:
        return _slim_expert_mlp(x, gate_and_up, down, activation, assignment, shared)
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


def _has_whole_halves(gate_and_up: Weight, down: Weight) -> bool:
    """Whether no block of scales has both gates and what they multiply."""
    is_in_blocks = isinstance(gate_and_up, Fp8Weight) and gate_and_up.block_height > 1
    return not is_in_blocks or down.shape[1] % FP8_BLOCK == 0


def _multiply_rounded(
    product: Product, rounded: Rounded, weight: QuantizedWeight, bias: Tensor | None, like: Tensor
) -> Tensor:
    out = like.new_empty(len(like), weight.shape[0])
    if product is Product.SLIM:
        slim_hopper.multiply(rounded, weight, out, bias=bias)
        return out
    wide_hopper.multiply(rounded, weight, out)
    return out if bias is None else out.add_(bias)


def _slim_expert_mlp(
    x: Tensor, gate_and_up: Weight, down: Weight, activation: Activation, assignment: Assignment, shared: Tensor | None
) -> Tensor:
    """The rounding follows the sorting, so that the first weights can travel meanwhile."""
    assignment = sorted_into_tiles(assignment, slim_hopper.tile_pairs(assignment))
    num_pairs = assignment.experts.numel()
    inner = new_rounded(x, num_pairs, down.shape[1])
    slim_hopper.multiply(round_groups(x, len(x)), gate_and_up, inner, activation, assignment)
    results = x.new_empty(num_pairs, x.shape[1])
    slim_hopper.multiply(inner, down, results, None, assignment)
    return experts.mix_experts(results, assignment, shared)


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
