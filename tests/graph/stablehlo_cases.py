"""Expressions for the differential test, and the tensors that they name."""

import math

import torch
from stablehlo_support import expressions

from transpile.runtime._private.supported import RELEASE

inf, nan = math.inf, math.nan
FLOATS = [0.0, -0.0, 1, -1, 2, 0.5, -0.3, 0.1, 2.5, -3.5, 8, 49, 1000, -100, 1e-3, inf, -inf, nan]
INTEGERS = [0, 1, -1, 2, -2, 3, 7, -7, 8, 65, 100, -128, 127]


def pool(dtype):
    """`x` and `y` broadcast to every pair of awkward values. Letters from `a` on are ordinary."""
    generator = torch.Generator().manual_seed(0)

    def drawn(*shape):
        values = torch.randn(shape, generator=generator)
        if dtype == torch.bool:
            return values > 0
        return values.to(dtype) if dtype.is_floating_point else (values * 3).long().to(dtype)

    def among(values, *shape):
        return values[torch.randint(len(values), shape, generator=generator)]

    special = torch.tensor(FLOATS if dtype.is_floating_point else INTEGERS).to(dtype)
    return {
        "x": special[:, None].clone(),
        "y": special.clone(),
        "nonzero": special[special != 0],
        "odd": among(special, 5, 6),
        "odd_image": among(special, 1, 2, 7, 6),
        "a": drawn(4, 6),
        "b": drawn(4, 6),
        "c": drawn(2, 3, 4),
        "v": drawn(6),
        "one": drawn(1).sum(0, dtype=dtype),
        "empty": drawn(0, 6),
        "image": drawn(2, 4, 7, 6),
        "volume": drawn(1, 2, 5, 4, 6),
        "kernel": drawn(4, 2, 3, 2),
        "z": torch.randn(4, 6, dtype=torch.complex64, generator=generator),
        "mask": torch.randn(4, 6, generator=generator) > 0,
        "i": torch.tensor([3, 0, 0, 2]),
        "back": torch.tensor([[-1, 2], [-4, 1]]),
        "grid": among(torch.arange(4), 3, 5),
    }


# One rounding at most, so the result must have the same bits as torch's.
EXACT = expressions("""
    x + y; x - y; x * y; x / y; x + 2; 3 - x; x * 2.5; x / 49; -x; x.abs(); x.sign(); x ** 2
    x ** 0; x ** 1; aten.add.Scalar(x, 2); aten.sub.Scalar(x, 2); aten.mul.Scalar(x, 3)
    x % nonzero; x.fmod(nonzero); x // 3; x % -3; x.fmod(2.5); 7 % nonzero
    x.div(nonzero, rounding_mode="trunc"); aten.div.Scalar_mode(x, 2, rounding_mode="floor")
    aten.div.Scalar(x, 4); x.copysign(y); x.copysign(-1); x.signbit(); x.reciprocal()
    x == y; x != y; x < y; x <= y; x > y; x >= y; x == 0.1; x != 2; x < 2.5; x <= -1; x > 1; x >= 0
    x.isnan(); x.isinf(); x.isfinite(); x.floor(); x.ceil(); x.round(); x.trunc(); x.relu()
    x.maximum(y); x.minimum(y); x.fmax(y); x.fmin(y); x.clamp(1, 2); x.clamp(max=0.5)
    x.clamp(y, y.flip(0)); x.clamp(3, 1); F.hardtanh(x); torch.where(x > 0, y, 2); x.nan_to_num()
    x.clamp(-1); x.clamp(max=-1); x.clamp(-300, 300); x.clamp_max(300); x.clamp_min(-300)
    x.logical_and(y); x.logical_or(y); x.logical_xor(y); x.logical_not(); x.bool(); x.half().float()
    x.double(); x.bfloat16(); a.int(); a.to(torch.uint8); one + a; empty + v; empty.exp()
""")
BITS = expressions("""
    x & y; x | y; x ^ y; ~x; x & 5; x | 5; x ^ 5; torch.bitwise_and(5, x); torch.bitwise_or(5, x)
    torch.bitwise_xor(5, x); x << y; x >> y; x << 2; x >> 2; x ** y; x ** 5; 2 ** y.abs()
    x // nonzero
    x.bitwise_left_shift(y); x.bitwise_left_shift(3); torch.bitwise_left_shift(3, x)
    x.bitwise_right_shift(y); x.bitwise_right_shift(1); torch.bitwise_right_shift(99, x)
""")
FUNCTIONS = expressions("""
    x.exp(); x.exp2(); x.expm1(); x.log(); x.log2(); x.log10(); x.log1p(); x.sqrt(); x.rsqrt()
    x.sin(); x.cos(); x.tan(); x.asin(); x.acos(); x.atan(); x.sinh(); x.cosh(); x.tanh()
    x.asinh(); x.acosh(); x.atanh(); x.erf(); x.erfc(); x.erfinv(); x.sigmoid(); x.lgamma()
    x.digamma(); x.atan2(y); x.hypot(y); x.nextafter(y); x ** y; x ** 3; x ** 0.5; x ** -0.5
    x ** -2; x ** 1.5; 2 ** x; (x + 20).exp().log(); x.log2().floor(); x.round(decimals=1)
    x.round(decimals=-1); x.add(y, alpha=2); x.sub(y, alpha=0.5); x / y; x // y; x % y
    F.gelu(a); F.gelu(a, approximate="tanh"); F.silu(x); F.elu(x); F.leaky_relu(x, 0.1)
    F.softplus(x); F.hardswish(a); F.mish(a); F.logsigmoid(a); F.glu(a); a.lerp(b, 0.25)
""")
PROMOTIONS = expressions("""
    a + i[:, None]; a.half() * b; a.half() + b.bfloat16(); a.half() * one; i * one; i + 0.5; i / 2
    mask + 1; mask * 2.5; mask + mask; mask & (a > 0); i.int() + one.long(); i.byte() - i.char()
    a > i[:, None]; i == 2.0; i.byte() > -1; a.half() == a; a.half() < one; i.sin(); i ** 0.5
    torch.where(mask, a, i[:, None]); torch.cat([a, mask]); torch.stack([i, i.int()]); mask.sum()
    i.int().sum(); mask.cumsum(1); a.sum(dtype=torch.float64); i.mean(dtype=torch.float32)
    a.sum(dtype=torch.int64); i.clamp(0.5, 2.5); a.half().maximum(b); a.half().softmax(1, a.dtype)
    i.copysign(one); i.double() + one; a.masked_fill(mask, -inf); i.masked_fill(i > 0, -1)
""")
SHAPES = expressions("""
    a.view(2, -1); a.t(); c.permute(-1, 0, 1); c.transpose(0, 2).reshape(-1); a[None, :, None]
    a[:1].squeeze(); a[:1].squeeze((0, 1)); v.expand(2, 3, -1); a.repeat(2, 1, 3); a.flip(0, -1)
    a[1:3]; a[:, -4::2]; a[2:100]; a[3:1]; a[-100:-1]; a[:, ::9]; a[-1]; a[:, 2]; a.narrow(1, -3, 2)
    torch.cat([a, empty, b]); torch.cat([a, b], -1); torch.cat([a, empty[:, 0]]); a.unbind(1)
    a.split([1, 0, 5], 1); a.chunk(3); torch.stack([a, b], 1); a.roll(2, 1); a.tril(); a.triu(1)
    F.pad(a, (1, 2), value=1); F.pad(c, (-1, 2, 1, -1)); F.pad(empty, (0, 0, 1, 1)); a.diag(-1)
    F.pad(c, (2, 1), "reflect"); F.pad(image, (1, 2, 2, 0), "replicate"); c.diagonal(1, -1, 0)
    F.pad(c, (2, 1), "circular"); a.slice_scatter(b[:2], 0, 1, 3); a.select_scatter(v, 0, -1)
    a.slice_scatter(b[:, :3], 1, 1, None, 2); a.diagonal_scatter(v[:4], 1); c.unfold(1, 2, 1)
    a.as_strided((2, 3), (1, 2), 4); a.t().as_strided((6,), (1,), 2); one.flip(0); one.expand(2)
    a.as_strided_scatter(v[:4].view(2, 2), (2, 2), (1, 7), 3); F.pixel_shuffle(image, 2)
    a.clone().copy_(v); a.new_zeros(2, 3); torch.full_like(a, 1); torch.ones_like(empty); a.detach()
    a.new_empty(3).fill_(1); torch.empty(2, 2).zero_(); torch.empty_like(a.t()).copy_(b.t())
    torch.arange(5); torch.arange(9, -3, -4); torch.arange(0, 1, 0.125); torch.eye(3, 4)
    torch.tensor([1.5, nan]); torch.full((2,), -inf); torch.full((), 1e-7); a.view(torch.uint8)
    a.view(torch.int8).view(a.dtype); a.view(torch.int16); v.repeat_interleave(2)
""")
INDEXING = expressions("""
    a[i]; a[back]; a[:, back]; a[back, back]; c[back % 2, :, back]; image[:, back, back]; a[i[:0]]
    image[back % 2, :, i[:2], -1]; a[i.int()]; a.index_select(1, i); a.index_select(0, i[0])
    a.gather(0, grid); a.gather(-1, grid); one.gather(0, i[1]); F.embedding(grid, a); a.take(back)
    a.index_put((back,), v); a.index_put((i, i), v[:4], True); a.index_put((back, back), one)
    aten.index_put(image, [None, back, None, back], one); a.index_put((i[:0],), v)
    aten.index_put(image, [None, back, back], v); a.index_put((mask,), one, True)
    a.index_put((mask[:, 0],), v); a.index_add(0, i, b); a.index_copy(1, i[2:], b[:, :2])
    a.index_fill(0, i, 1); a.scatter(0, grid, b); a.scatter(1, grid, 1); a.scatter_add(0, grid, b)
    a.scatter(1, grid, 2, reduce="multiply"); aten.scatter.reduce(a, 0, grid, b, reduce="add")
    a.scatter_reduce(0, grid, b, "amax", include_self=False); a.scatter_reduce(1, grid, odd, "amin")
    a.scatter_reduce(0, grid, b, "mean"); a.scatter_reduce(0, grid, b, "mean", include_self=False)
    a.scatter_reduce(0, grid, b, "prod", include_self=False); a.scatter(0, grid[:0], b)
    a.masked_scatter(mask, b); a.masked_scatter(mask[0], odd); F.one_hot(i, 5)
    a.repeat_interleave(i, 0, output_size=5); odd.histc(4, -1, 2.5)
""")
REDUCTIONS = expressions("""
    a.sum(); a.sum(-1, True); c.sum((0, 2)); odd.sum(0); one.sum(0); empty.sum(0); empty.sum(1)
    a.mean(); c.mean((-1, 0), True); empty.mean(0); a.prod(); a.prod(1); empty.prod(0); odd.amax(1)
    odd.amin(0, True); odd.max(); a.min(); a.aminmax(dim=0); odd.max(1); odd.min(0, True)
    one.max(0)
    odd.argmax(); odd.argmin(1); a.argmax(keepdim=True); a.any(); odd.all(1); c.any((0, 2))
    a.any(())
    empty.any(0); empty.all(); a.var(); a.std(1); a.var(0, correction=0); torch.var_mean(c, (0, 1))
    a[:1].var(0); a.cumsum(1); odd.cumsum(0); a.cumprod(-1); one.cumsum(0); empty.cumsum(0)
    a.logsumexp(1); a.softmax(0); odd.softmax(1); a.log_softmax(-1); a.norm(); a.norm(1, 0)
    odd.sort(stable=True); odd.sort(dim=0, descending=True, stable=True); odd.sort()[0]; one.sort()
    odd.topk(3)[0]; odd.topk(2, 0, False)[0]; torch.arange(6).flip(0).topk(2); a.topk(0)
    torch.bucketize(odd, v.sort()[0]); torch.bucketize(1, v.sort()[0], right=True)
    torch.searchsorted(odd.sort()[0], odd, side="right"); torch.searchsorted(v.sort()[0], 1)
    torch.searchsorted(v, a, sorter=v.argsort(), out_int32=True); odd.count_nonzero(0)
    odd.cummax(1); odd.cummin(0); odd.logcumsumexp(1); odd.kthvalue(2)[0]; odd.median(0)[0]
    a.median(); torch.arange(6).flip(0).median(0)
""")
LAYERS = expressions("""
    a @ b.t(); c @ a; c @ c.mT; a @ v; v @ v; empty.t() @ empty; F.linear(c, a.t(), v)
    torch.addmm(odd[:4, :4], a, b.t(), beta=0, alpha=2); torch.addmm(one, a, b.t(), beta=3)
    torch.einsum("ijk,kl->lij", c, a); torch._int_mm(a.char(), b.char().t()); a[:, 0].addmv(a, v)
    F.conv2d(image, kernel, v[:4], (2, 1), (1, 2), (1, 2), 2); F.conv2d(image[:, :2], kernel)
    F.conv2d(image, kernel, padding="same", groups=2); F.conv1d(image[0, :, :2], kernel[..., 0])
    F.conv3d(volume, kernel[..., None], padding=1); F.conv2d(image, kernel[:, :1], groups=4)
    F.conv_transpose2d(image, kernel, v[:4], 2, (1, 2), (1, 0), 2, (2, 1))
    F.conv_transpose1d(image[..., 0], kernel[..., 0], stride=3); F.unfold(image, 2, padding=1)
    F.max_pool2d(image, 2); F.max_pool2d(odd_image, 3, 2, 1); F.max_pool1d(c, 2, 1)
    F.max_pool2d(odd_image, (3, 2), 2, (1, 0), (1, 2), True, True); F.avg_pool1d(c, 3, 1, 1)
    F.max_pool3d(volume, 2, ceil_mode=True, return_indices=True); F.avg_pool2d(image[0], 2)
    F.avg_pool2d(image, 3, 2, 1, True); F.avg_pool2d(image, 3, 2, 1, True, False)
    F.avg_pool3d(volume, 2, divisor_override=3); F.adaptive_avg_pool2d(image, 1)
    F.adaptive_avg_pool2d(image, (3, 8)); F.adaptive_avg_pool3d(volume, (2, 2, 4))
    F.adaptive_max_pool2d(odd_image, (3, 4), True); F.adaptive_max_pool3d(volume, (2, 2, 3), True)
    torch.cdist(a, b); torch.cdist(c, c[0], 1); torch.cdist(a, b, inf); torch.cdist(a, a, 0)
""")
SPECTRA = expressions("""
    torch.fft.rfft(a); torch.fft.rfftn(c, dim=(2, 1), norm="ortho"); torch.fft.fft(a, dim=0)
    torch.fft.ifft2(z); torch.fft.fft(z, 5, norm="forward"); torch.fft.irfft(z, 7)
    torch.fft.irfft2(z)
    torch.fft.hfft(z); torch.fft.ihfft(a); torch.complex(a, v); torch.polar(a.abs(), b); x.angle()
    torch.stft(a.flatten(), 6, 2, window=v, return_complex=True).abs() ** 2; z.angle(); z.real
    z.conj().imag; z.conj() * z; z.conj_physical(); torch.view_as_complex(a.view(4, 3, 2) * 1)
    z * 2j + a; 1 - z; z / z.flip(0); -z.exp(); z @ z.t(); z[None] @ z.mT[None]; z.sum(0); z.mean()
    z[i, 1:]; z.gather(0, grid); z.index_select(1, i); torch.cat([z, a]).repeat(1, 2); z.unbind()
    torch.where(mask, z, 1j); F.pad(z, (1, 0)); z.unfold(1, 2, 2); z.bool(); z.double(); z.cdouble()
    z.split(3, 1); z.slice_scatter(z[:1], 0, 3); torch.full_like(z, 1j); z.clone().copy_(v)
""")
COMPOSITES = expressions("""
    F.layer_norm(a, [6], v, v); F.group_norm(image, 2, v[:4], v[2:]); F.rms_norm(a, [6], v)
    F.batch_norm(image, v[:4], v[2:].abs(), v[:4], v[:4]); F.instance_norm(image); F.normalize(a)
    F.scaled_dot_product_attention(image, image, image, is_causal=True); F.dropout(a, 0.5, False)
    F.scaled_dot_product_attention(a, b, b, mask[:, :4] & (i > 0)[:, None]); F.cross_entropy(a, i)
    F.interpolate(image, scale_factor=2); F.interpolate(image, (5, 9), mode="bilinear")
    F.interpolate(image, (4, 4), mode="bicubic"); F.interpolate(c, 7, mode="linear")
    F.grid_sample(image, c.view(2, 2, 3, 2), align_corners=False); torch.linspace(0, 1, 7)
    F.local_response_norm(image, 3); F.cosine_similarity(a, b)
""")
COMPOSITES += ["torch.hann_window(8)"] * (RELEASE >= (2, 12))  # 2.11 cannot decompose it
