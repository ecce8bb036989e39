"""Rounds weights to FP8 and FP4. Each function returns the codes, the scales, and the weights that they stand for."""

import torch

_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def largest_in_blocks(weight, block):
    return torch.nn.functional.max_pool2d(weight.abs()[None], tuple(block), ceil_mode=True)[0]


def spread(scales, block, shape):
    """Gives each weight its block's scale."""
    return scales.float().repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[: shape[0], : shape[1]]


def nearest(values, levels):
    return (values[..., None] - levels).abs().argmin(-1)


def _powers_of_two(least):
    exponents = least.log2().ceil()
    return (exponents + 127).to(torch.uint8), 2**exponents


def fp8(weight, block, scale_type=torch.float32, powers_of_two=False):
    weight = torch.tensor(weight)
    least = largest_in_blocks(weight, block) / 448
    stored, scales = _powers_of_two(least) if powers_of_two else (least.to(scale_type),) * 2
    scales = spread(scales, block, weight.shape)
    codes = (weight / scales).clamp(-448, 448).to(torch.float8_e4m3fn)
    return codes, stored, (codes.float() * scales).numpy()


def fp4(weight, factor=None):
    """NVFP4 if there is a `factor` for the whole tensor, or else MXFP4. Two codes share a byte, the first lowest."""
    weight, block, levels = torch.tensor(weight), (1, 16 if factor else 32), torch.cat([_E2M1, -_E2M1])
    least = largest_in_blocks(weight, block) / 6
    if factor:
        stored = (least / factor).clamp(max=448).to(torch.float8_e4m3fn)
        scales = stored.float() * factor
    else:
        stored, scales = _powers_of_two(least)
    scales = spread(scales, block, weight.shape)
    codes = nearest(weight / scales, levels)
    return (codes[:, 0::2] | codes[:, 1::2] << 4).to(torch.uint8), stored, (levels[codes] * scales).numpy()
