"""The vision tower: from an image's pixels to the embeddings of its tokens."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from stoker_core.checkpoint.vision import Vision
from stoker_core.images import Image
from stoker_core.parallel.tower import Affine, BlockPlan, TowerPlan, kept_tokens
from stoker_core.pixels import unpack
from stoker_core.recent import Recent
from stoker_engine.bus import download
from stoker_engine.models.layers import Parts, is_finite

_ROPE_THETA = 10_000.0
# Not cuDNN's, which torch prefers on some GPUs: it compiles anew for each size of image.
_ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Tower:
    """On a GPU, each weight crosses the bus for each image, and the embeddings that are kept stay on the host."""

    def __init__(self, parts: Parts, vision: Vision, plan: TowerPlan) -> None:
        self._vision, self._plan = vision, plan
        self._kernels, self._pulse = parts.kernels, parts.links.pulse
        self._device, self._dtype = parts.weights.device, parts.dtype
        # On a CPU, only the kernels have threads. On a GPU, they would be compiled in the middle of a request.
        self._uses_kernels = self._device.type == "cpu"
        self._weights = {held: parts.weights.tensor(held) for held in plan.held}
        self._kept = Recent[Tensor](kept_tokens(vision))  # by digest

    def is_finite(self) -> bool:
        return all(map(is_finite, self._weights.values()))

    def embeddings(self, image: Image, tokens: slice) -> Tensor:
        """A prompt may take several steps to cross one image, and the tower runs in the first."""
        if (whole := self._kept.get(image.digest)) is None:
            whole = self._encode(image)
            whole = download(whole) if whole.is_cuda else whole
            self._kept.put(image.digest, whole, len(whole))
        return self._on_device(whole[tokens])

    def _encode(self, image: Image) -> Tensor:
        vision, plan = self._vision, self._plan
        rows, columns = image.height // vision.patch_pixels, image.width // vision.patch_pixels
        x = self._project(self._patches(image, rows, columns), plan.patches).add_(self._positions(rows, columns))
        turns = self._turns(rows, columns) if vision.kind == "kimi" else None
        for block in plan.blocks:
            x += self._project(self._attend(x, block, turns), block.output)
            x += self._project(self._widen(x, block), block.down)
            self._pulse.tower_layers += 1
        x = self._norm(x, plan.final_norm, vision.norm_eps)
        if plan.projector_norm:
            x = self._norm(x, plan.projector_norm, vision.projector_eps)
        side = vision.merged_side
        x = x.view(rows // side, side, columns // side, side, -1).transpose(1, 2).reshape(image.token_count, -1)
        for projection in plan.projector[:-1]:
            x = F.gelu(self._project(x, projection))
        return self._project(x, plan.projector[-1])

    def _patches(self, image: Image, rows: int, columns: int) -> Tensor:
        """Row by row, each as a convolution's kernel is laid out, with values from -1 to 1."""
        side, pixels = self._vision.patch_pixels, torch.from_numpy(unpack(image.packed, image.height, image.width))
        pixels = self._on_device(pixels.pin_memory() if self._device.type == "cuda" else pixels)
        patches = pixels[: rows * side, : columns * side].reshape(rows, side, columns, side, 3).permute(0, 2, 4, 1, 3)
        return patches.reshape(rows * columns, -1).float().div_(127.5).sub_(1).to(self._dtype)

    def _positions(self, rows: int, columns: int) -> Tensor:
        table = self._on_device(self._weights[self._plan.positions]).view(*self._vision.position_grid, -1)
        if table.shape[:2] != (rows, columns):
            planes = table.permute(2, 0, 1)[None].float()
            table = F.interpolate(planes, (rows, columns), mode="bicubic")[0].permute(1, 2, 0)
        return table.reshape(rows * columns, -1).to(self._dtype)

    def _turns(self, rows: int, columns: int) -> Tensor:
        """RoPE as complex numbers, [patches, 1, 1, pairs]. Pairs take turns to follow the column and the row."""
        count = self._vision.width // self._vision.heads // 4
        frequencies = _ROPE_THETA ** -(torch.arange(count, device=self._device) / count)
        patches = torch.arange(rows * columns, device=self._device)
        places = torch.stack([patches % columns, patches // columns], dim=1)
        angles = (places[:, None, :] * frequencies[:, None]).view(len(patches), 1, 1, -1)
        return torch.complex(angles.cos(), angles.sin())

    def _attend(self, x: Tensor, block: BlockPlan, turns: Tensor | None) -> Tensor:
        """Every patch sees every other."""
        qkv = self._project(self._norm(x, block.attention_norm, self._vision.norm_eps), block.qkv)
        qkv = qkv.view(len(x), 3, self._vision.heads, -1)
        if turns is not None:
            pairs = torch.view_as_complex(qkv[:, :2].float().unflatten(-1, (-1, 2)))  # type: ignore[no-untyped-call]
            qkv[:, :2] = torch.view_as_real(pairs * turns).flatten(-2)
        if self._uses_kernels:
            query, keys, values = qkv.unbind(1)
            keys, values = (each.transpose(0, 1).contiguous().transpose(0, 1) for each in (keys, values))
            visible = torch.full((len(x),), len(x), dtype=torch.int32)
            mixed = self._kernels.expanded_attention(query, keys, values, visible, qkv.shape[-1] ** -0.5).mixed
        else:
            query, keys, values = qkv.permute(1, 2, 0, 3)[:, None].unbind()
            with sdpa_kernel(_ATTENTION_BACKENDS):
                mixed = F.scaled_dot_product_attention(query, keys, values)[0].transpose(0, 1)
        return mixed.reshape(len(x), -1)

    def _widen(self, x: Tensor, block: BlockPlan) -> Tensor:
        return F.gelu(self._project(self._norm(x, block.mlp_norm, self._vision.norm_eps), block.up), approximate="tanh")

    def _project(self, x: Tensor, affine: Affine) -> Tensor:
        weight, bias = self._tensors(affine)
        return (self._kernels.linear if self._uses_kernels else F.linear)(x, weight.flatten(1), bias)

    def _norm(self, x: Tensor, affine: Affine, eps: float) -> Tensor:
        weight, bias = self._tensors(affine)
        return F.layer_norm(x, x.shape[-1:], weight.to(x.dtype), None if bias is None else bias.to(x.dtype), eps)

    def _tensors(self, affine: Affine) -> tuple[Tensor, Tensor | None]:
        bias = self._on_device(self._weights[affine.bias]) if affine.bias else None
        return self._on_device(self._weights[affine.weight]), bias

    def _on_device(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._device, non_blocking=True)
