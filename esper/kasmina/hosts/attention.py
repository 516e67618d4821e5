"""This module passes a model's masks and key-value cache on to attention layers added to it.

A seed on one of PyTorch's or Hugging Face's layers follows the masks and the cache that the layer
itself is given. Other code has conventions of its own, so there attention seeds are barred if the
model has padding or a cache.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache as memoized
from typing import Any

import torch
from torch import Tensor, nn

from esper.errors import EsperError

_TORCH_LAYERS = (
    *(nn.TransformerEncoderLayer, nn.TransformerEncoder),
    *(nn.TransformerDecoderLayer, nn.TransformerDecoder),
)
_TORCH_MASKS = ("mask", "src_mask", "tgt_mask")
_TORCH_PADDING = ("src_key_padding_mask", "tgt_key_padding_mask")
CACHES = ("cache", "past_key_values", "past_key_value", "layer_past")  # Hugging Face's names
_HIDING = -1e3  # an additive mask hides the positions where it is below this


@dataclass(frozen=True)
class SeedCache:
    """This stores an added attention layer's past keys and values in a Hugging Face cache."""

    cache: Any
    seed: nn.Module
    is_token: Tensor | None  # (B, T), or longer: False for padding

    def extend(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Append new keys and values to the cache, and return all so far, with a padding mask.

        The padding is kept too, since a recurrent layer is shown it only once.
        """
        batch, _, length, _ = key.shape
        is_token = key.new_ones(batch, length) if self.is_token is None else self.is_token
        is_token = self._extend("is_token", is_token.bool()[:, None, -length:, None])
        return self._extend("key", key), self._extend("value", value), is_token.mT

    def _extend(self, name: str, new: Tensor) -> Tensor:
        if torch.compiler.is_exporting():  # an export returns no cache
            return new
        if "esper_seeds" not in vars(self.cache):
            self.cache.esper_seeds = {}
            self.cache.__class__ = _with_seeds(self.cache.__class__)
        kept = self.cache.esper_seeds.get((id(self.seed), name), new[:, :, :0])
        # The layer has already added its own. The cache may have been cut back since the last call.
        if (earlier := self.cache.get_seq_length() - new.size(2)) > 0:
            if kept.size(2) < earlier or kept.size(0) != new.size(0):
                raise EsperError("An attention seed cannot follow this cache. Set use_cache=False.")
            new = torch.cat([kept[:, :, :earlier], new], 2)
        self.cache.esper_seeds[id(self.seed), name] = new
        return new


@memoized
def _with_seeds(kind: Any) -> type:
    """Subclass a cache so that beam search also reorders the added layers' keys and values."""

    def reorder_cache(cache: Any, beams: Tensor) -> None:
        kind.reorder_cache(cache, beams)
        cache.esper_seeds = {name: kept[beams] for name, kept in cache.esper_seeds.items()}

    return type(kind.__name__, (kind,), {"reorder_cache": reorder_cache})


@dataclass(frozen=True)
class AttentionContext:
    """This carries the masks and key-value cache that an attention layer uses in a forward pass."""

    causal: bool
    masks: tuple[Tensor, ...] = ()  # each (B, 1, queries, keys) or broadcast so; True is visible
    past: SeedCache | None = None

    def keys(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the cached and new keys and values, with a mask of those each query may see."""
        queries, masks = key.size(2), self.masks
        if self.past:
            key, value, is_token = self.past.extend(key, value)
            masks += (is_token,)
        keys = key.size(2)
        place = torch.arange(keys, device=key.device)
        own = place[keys - queries :, None]
        visible = place <= (own if self.causal else place[-1:, None])
        for mask in masks:
            # A static cache's mask is longer than the past, and a sliding window's is shorter.
            if mask.size(-1) != keys:
                mask = nn.functional.pad(mask[..., :keys], (max(keys - mask.size(-1), 0), 0))
            visible = visible & mask
        return key, value, visible | (place == own)  # a query that sees nothing would give NaN


CAUSAL = AttentionContext(causal=True)


def has_known_masks(site: nn.Module) -> bool:
    """Tell whether a layer takes PyTorch's or Hugging Face's standard mask and cache arguments."""
    return isinstance(site, _TORCH_LAYERS) or type(site).__module__.startswith("transformers")


def context_of(
    site: nn.Module, given: Mapping[str, Any], causal: bool, seed: nn.Module
) -> AttentionContext:
    """Return the masks and cache for an added attention layer, from the previous layer's inputs."""
    if isinstance(site, _TORCH_LAYERS):
        return AttentionContext(causal, _torch_masks(site, given))
    mask = given.get("attention_mask")
    if mask is not None and not isinstance(mask, Tensor):
        raise EsperError('An attention seed cannot read this mask. Set attn_implementation="sdpa".')
    masks = () if mask is None else (_hugging_face_mask(mask),)
    cache = next((given[name] for name in CACHES if given.get(name) is not None), None)
    if cache is None:
        return AttentionContext(causal, masks)
    if not hasattr(cache, "get_seq_length"):
        raise EsperError("An attention seed cannot follow this cache. Set use_cache=False.")
    if mask is not None and mask.dim() == 2:  # which may be of the latest tokens alone
        return AttentionContext(causal, (), SeedCache(cache, seed, mask))
    return AttentionContext(causal, masks, SeedCache(cache, seed, None))


def _hugging_face_mask(mask: Tensor) -> Tensor:
    if mask.dim() == 2:
        return mask.bool()[:, None, None]
    visible = mask > _HIDING if mask.is_floating_point() else mask.bool()
    return visible[:, None] if mask.dim() == 3 else visible[:, :1]


def _torch_masks(site: nn.Module, given: Mapping[str, Any]) -> tuple[Tensor, ...]:
    masks = []
    for name in (*_TORCH_MASKS, *_TORCH_PADDING):
        if (mask := given.get(name)) is None:
            continue
        visible = mask > _HIDING if mask.is_floating_point() else ~mask
        if name in _TORCH_PADDING:
            visible = visible[:, None, None]
        elif mask.dim() == 3:  # (B × heads, T, T)
            heads = next(m.num_heads for m in site.modules() if hasattr(m, "num_heads"))
            visible = visible.unflatten(0, (-1, heads))[:, :1]
        masks.append(visible)
    if (tokens := given.get("src")) is not None and tokens.is_nested:  # it has dropped its padding
        masks.append(torch.ones_like(tokens).to_padded_tensor(0.0)[:, None, None, :, 0].bool())
    return tuple(masks)
