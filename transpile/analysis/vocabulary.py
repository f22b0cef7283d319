"""What torch's names mean. The rewriter never imports torch, so it keeps these lists."""

from __future__ import annotations

from functools import cache


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


TRUTH_METHODS = _words("""
    all any bool eq ge gt isclose isfinite isin isinf isnan isneginf isposinf le logical_and
    logical_not logical_or logical_xor lt ne
""")

VIEW_METHODS = _words("""
    bfloat16 bool chunk contiguous cpu cuda detach diagonal double expand expand_as flatten float
    half int long movedim narrow permute reshape reshape_as select split squeeze t to transpose
    type type_as unbind unflatten unfold unsqueeze view view_as
""")
"""These may return their receiver, or a view of it."""

TENSOR_METHODS = (TRUTH_METHODS | VIEW_METHODS) - _words("select split type") | _words("""
    abs add_ amax amin argmax argmin argsort ceil clamp clamp_ clamp_max clamp_min clip clone copy_
    cos count_nonzero cumprod cumsum det div div_ dot erf exp expm1 fill_ flip floor gather
    index_select log1p log_softmax logsumexp masked_fill masked_fill_ matmul max mean median min mm
    mul mul_ nan_to_num nanmean nansum neg new_empty new_full new_ones new_tensor new_zeros nonzero
    norm pow prod reciprocal relu repeat repeat_interleave roll round rsqrt scatter sigmoid sign sin
    softmax sqrt square std sub_ sum tanh topk trace tril triu var zero_
""")
"""Calling one of these shows that the receiver is a tensor."""

METADATA_METHODS = _words("""
    data_ptr dim element_size get_device is_complex is_contiguous is_floating_point is_pinned
    ndimension nelement numel size storage_offset stride
""")
METADATA_ATTRIBUTES = _words("device dtype is_cuda layout ndim requires_grad shape")
VIEW_ATTRIBUTES = _words("H T data grad imag indices mH mT real values")

SCALAR_READS = _words("allclose equal is_nonzero item numpy tolist")
"""Methods and torch functions that turn a tensor's values into Python ones."""

RANDOM_FUNCTIONS = _words("""
    bernoulli multinomial normal poisson rand rand_like randint randint_like randn randn_like
    randperm
""")

CAN_FAIL = _words("""
    binary_cross_entropy cholesky cross_entropy embedding floor_divide fmod gather index_add
    index_select inv inverse nll_loss one_hot remainder scatter scatter_add solve take
""")
"""These raise on some values, such as an index out of range."""

STEEP = _words("""
    acos acosh asin atanh div divide exp log log10 log1p log2 pow reciprocal rsqrt sqrt std
""")
"""These have an infinite derivative somewhere, which turns a zero gradient into NaN."""

REDUCTIONS = _words("amax amin max mean median min norm prod std sum var")
KEEP_SHAPE = _words("""
    abs add ceil clamp clamp_max clamp_min clip clone contiguous cos detach div elu erf exp flip
    floor full_like gelu leaky_relu log log1p log_softmax masked_fill maximum minimum mul nan_to_num
    neg ones_like pow relu roll round rsqrt sigmoid sign silu sin softmax softplus sqrt square sub
    tanh tril triu where zeros_like
""")
"""These give the shape and dtype of their input."""

GIVE_FLOATS = _words("""
    bfloat16 cos double exp float half linspace log log_softmax logsumexp mean nanmean norm quantile
    rsqrt sigmoid sin softmax sqrt std tanh var
""")
KEEP_FLOATS = _words("""
    abs amax amin as_tensor clamp clone cpu cumsum detach flatten max median min prod reshape
    squeeze sum tensor view
""")
"""These give floating-point numbers if they are given them."""

MODE_SWITCHES = _words("""
    autocast enable_grad inference_mode no_grad record_function sdpa_kernel set_grad_enabled
""")

TAKE_NO_TENSOR_FIRST = _words("""
    arange as_tensor block_diag cat concat concatenate dstack einsum empty eye from_numpy full
    hstack linspace logspace meshgrid ones rand randint randn randperm scalar_tensor stack tensor
    vstack zeros
    bartlett_window blackman_window hamming_window hann_window kaiser_window
    cartesian_prod column_stack empty_strided fftfreq rfftfreq tril_indices triu_indices
""")
"""Their first argument is a size, a list or the like."""

_NOT_TENSOR_FUNCTIONS = _words("""
    autocast broadcast_shapes can_cast compile device dtype enable_grad finfo iinfo inference_mode
    initial_seed load manual_seed no_grad numel promote_types result_type save seed typename vmap
""")
_TENSOR_NAMESPACES = _words("torch torch.fft torch.linalg torch.nn.functional torch.special")
_PREDICATE_PREFIXES = ("_", "are_", "get_", "has_", "is_", "set_", "sym_", "use_")


@cache
def is_tensor_function(full_name: str) -> bool:
    """Whether calling the imported `full_name` gives a tensor, or a tuple of them."""
    namespace, _, name = full_name.rpartition(".")
    if namespace.startswith("torch") and name.endswith(("Tensor", "Parameter", "Buffer")):
        return True
    return (
        namespace in _TENSOR_NAMESPACES
        and name.islower()
        and not name.startswith(_PREDICATE_PREFIXES)
        and name not in _NOT_TENSOR_FUNCTIONS | SCALAR_READS
    )


ROW_SELECTORS = _words("masked_select unique unique_consecutive")
"""The length of their result depends on the values of their input."""

SIZED_BY_DATA = ROW_SELECTORS | _words("argwhere bincount nonzero one_hot repeat_interleave")
"""So may the shape of what these give."""

FULL_REDUCTIONS = REDUCTIONS | _words("all any count_nonzero logsumexp nanmean nansum")
POSITIONS = _words("argmax argmin count_nonzero")
"""Without a dimension, these give one integer."""

TAKE_SIZES = _words("""
    adaptive_avg_pool1d adaptive_avg_pool2d arange bincount broadcast_to chunk empty expand eye
    interpolate kthvalue multinomial narrow new_empty new_ones new_zeros one_hot ones permute rand
    randint randn randperm repeat repeat_interleave reshape resize_ roll select split squeeze
    tensor_split tile topk transpose tril triu unflatten unfold unsqueeze view zeros
""")
"""Every number that these take is a size, a count or a dimension."""

SIZE_POSITIONS = {"full": 0, "linspace": 2, "logspace": 2, "new_full": 1, "pad": 1}
"""The one input that is a size. A receiver is input 0."""

REARRANGES = _words("""
    argsort cat chunk column_stack concat concatenate cummax cummin cumprod cumsum diff expand
    expand_as flatten flip hstack kthvalue median nonzero permute quantile rearrange repeat
    repeat_interleave reshape reshape_as roll sort split stack t tile topk transpose unbind
    unflatten view view_as vstack
""")
"""These depend on how many rows there are, or on their order."""

ROW_PRODUCTS = _words("linear matmul")
"""These treat each row of their first input by itself."""
MATRIX_PRODUCTS = ROW_PRODUCTS | _words("bmm cdist einsum mm")


def makes_buffer(full_name: str) -> bool:
    return full_name.startswith("torch.") and full_name.endswith(".Buffer")
