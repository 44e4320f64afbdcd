"""The smallest options of each of spandrel's networks that spandrel itself still recognises."""

from srforge.models import Architecture
from srforge.models.architecture import architectures

_SWIN = {"embed_dim": 12, "depths": [2], "num_heads": [2]}
_DUAL = {"embed_dim": 32, "depth": [2], "num_heads": [2], "split_size": [2, 4]}
TINY = {
    "atd": {"preset": "light", **_SWIN, "window_size": 8, "num_tokens": 4, "category_size": 256},
    "aurasr": {"dim": 1, "attn_depths": [1] * 5, "mid_attn_depth": 1, "self_attn_dim_head": 2},
    "craft": {"embed_dim": 48, "depths": [2], "num_heads": [2]},
    "dat": {"preset": "light", **_DUAL, "depth": [4]},
    "dctlsa": {"nf": 20},
    "ditn": {"dim": 8, "ITL_blocks": 1, "SAL_blocks": 1},
    "dncnn": {"nc": 4},
    "drct": {**_SWIN, "gc": 4, "window_size": 4},
    "drunet": {"nc": [4, 4, 4, 4]},
    "esrgan": {"num_filters": 4, "num_blocks": 1},
    "fbcnn": {"nc": [4, 4, 4, 512]},
    "fdat": {"embed_dim": 16, "num_groups": 1, "depth_per_group": 1, "mid_dim": 8},
    "fftformer": {"dim": 4, "num_blocks": [1, 1, 1], "num_refinement_blocks": 1},
    "gfpgan": {},
    "grl": {
        "preset": "tiny",
        "embed_dim": 16,
        "depths": [2],
        "window_size": 8,
        "stripe_size": [8, 8],
    },
    "hat": {**_SWIN, "window_size": 8, "squeeze_factor": 4, "num_feat": 8},
    "hvicidnet": {},
    "ipt": {"n_feats": 4, "num_layers": 1, "patch_size": 24},
    "kbnet_l": {"dim": 24, "num_blocks": [1, 1, 1, 1], "num_refinement_blocks": 1},
    "kbnet_s": {"width": 8, "middle_blk_num": 1, "enc_blk_nums": [1], "dec_blk_nums": [1]},
    "mixdehazenet": {"preset": "tiny", "embed_dims": [8, 8, 8, 8, 8]},
    "mmrealsr": {"num_feat": 8, "num_block": 1, "num_grow_ch": 4, "num_feats": [8, 8, 8, 8]},
    "moesr": {"dim": 16, "n_blocks": 1, "n_block": 1},
    "mosr": {"dim": 8, "n_block": 1},
    "nafnet": {"width": 4, "enc_blk_nums": [1], "middle_blk_num": 1, "dec_blk_nums": [1]},
    "omnisr": {"num_feat": 16, "res_num": 1},
    "plksr": {"dim": 8, "n_blocks": 1},
    "rcan": {"n_resgroups": 1, "n_resblocks": 1, "n_feats": 16},
    "realcugan": {},
    "realplksr": {"dim": 8, "n_blocks": 1},
    "restoreformer": {"ch": 32, "ch_mult": [1, 1, 1, 1, 2, 8], "n_embed": 8},
    "retinexformer": {"n_feat": 8},
    "rgt": _DUAL,
    "safmn": {"dim": 8, "n_blocks": 1},
    "safmnbcie": {"dim": 8, "n_blocks": 1, "num_layers": 1},
    "scunet": {"config": [1] * 7},
    "seemore": {"embedding_dim": 8, "num_layers": 1},
    "span": {"feature_channels": 4},
    "srvgg": {"num_feat": 4, "num_conv": 1},
    "swiftsrgan": {"num_channels": 4, "num_blocks": 1},
    "swin2sr": {"preset": "light", **_SWIN},
    "swinir": {"preset": "light", **_SWIN},
    "uformer": {"embed_dim": 4, "depths": [1] * 9},
}


def options(name, scale=2):
    """The `params` of a tiny one, at this scale if it has a choice."""
    entry = architectures()[name]
    free = scale in entry.get("scales", [scale] if "scale" in entry else [])
    return {"name": name, "scale": scale if free else None, **TINY[name]}


def tiny(name, scale=2, **changes):
    return Architecture(**options(name, scale) | changes)
