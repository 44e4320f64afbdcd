import pytest
import torch
from scipy import ndimage
from skimage import data
from torch.nn.functional import avg_pool2d
from torch.testing import assert_close

from srforge.data import Entry
from srforge.errors import UserError
from srforge.files import read_image
from srforge.transform import RegisterFrames
from srforge.transform.geometry import flip_rotate
from srforge.transform.registration import find_shifts

OFFSETS = torch.tensor([[0, 0], [1, -2], [-7, 3], [13, 22], [2, 1], [-19, -6], [5, 0]])


def photograph():
    return torch.from_numpy(data.astronaut()).permute(2, 0, 1)[:, 20:340, 60:420] / 255


def sampled(scene, factor, offsets=OFFSETS):
    """`[T, C, H, W]`: aliased frames whose content lies `offsets / factor` pixels further on."""
    frames = [scene.roll(offset.tolist(), (1, 2))[:, 24:-24, 24:-24] for offset in offsets]
    return avg_pool2d(torch.stack(frames), factor)


def weathered(frames):
    """Under other light and haze, with a masked cloud on each frame and an unmasked one on one."""
    count, channels, height, width = frames.shape
    level = frames.mean()
    frames = frames * (0.6 + torch.rand(count, channels, 1, 1))
    frames = frames + level * torch.rand(count, 1, 1, 1) * torch.linspace(0, 0.5, width)
    clear = torch.ones(count, 1, height, width, dtype=torch.bool)
    for mask in clear:
        top, left = torch.randint(height // 2, (2,))
        mask[:, top : top + height // 2, left : left + width // 2] = False
    frames[2, :, 10:22, 30:45] = 3 * level
    return torch.where(clear, frames, 3 * level), clear


def entry_of(frames, clear, **more):
    return Entry("a", lrs=frames.transpose(0, 1), qms=clear.transpose(0, 1), **more)


def centres(kernels):
    places = torch.tensor([-1.0, 0, 1])
    return torch.stack([kernels[0].sum(-1) @ places, kernels[0].sum(-2) @ places], 1)


@pytest.mark.parametrize("channels", [1, 3])
def test_known_shifts_are_found_under_clouds_and_other_light(channels, device):
    frames, clear = weathered(sampled(photograph()[:channels], 4))
    shifts = find_shifts(frames.to(device), clear.to(device)).cpu()
    assert_close(shifts - shifts[0], OFFSETS / 4, atol=0.05, rtol=0)
    assert shifts.median(0).values.tolist() == [0, 0]


def test_known_shifts_of_real_frames(sample_data):
    scenes = sorted((sample_data / "probav_scenes/val").glob("*/*"))
    assert scenes
    for scene in scenes:
        target = read_image(scene / "HR.png").pixels / 65535
        shifts = find_shifts(*weathered(sampled(target, 3)))
        assert_close(shifts - shifts[0], OFFSETS / 3, atol=0.05, rtol=0)

        # Two real frames of different days, of which one is moved on by SciPy.
        frames = [read_image(scene / f"LR00{k}.png").pixels / 65535 for k in (0, 1)]
        masks = [read_image(scene / f"QM00{k}.png").pixels != 0 for k in (0, 1)]
        by = (0, 1.37, -2.58)
        frames.append(torch.from_numpy(ndimage.shift(frames[1], by, order=5, mode="nearest")))
        masks.append(torch.from_numpy(ndimage.shift(masks[1], by, order=0)))
        shifts = find_shifts(torch.stack(frames), torch.stack(masks))
        assert_close(shifts[2] - shifts[1], torch.tensor(by[1:]), atol=0.05, rtol=0)


def test_frames_and_masks_end_up_on_the_reference():
    smooth = torch.from_numpy(ndimage.gaussian_filter(photograph(), (0, 4, 4)))
    frames = sampled(smooth, 4)
    clear = torch.ones_like(frames[:, :1], dtype=torch.bool)
    clear[3, :, 30, 40] = False
    entry = entry_of(frames, clear, lrs_mask=clear.transpose(0, 1))
    result = RegisterFrames(reference=0)(entry)
    inner = result.lrs[..., 10:24, 10:-10]
    assert_close(inner, frames[0, :, None, 10:24, 10:-10].expand_as(inner), atol=0.006, rtol=0)

    whole = (OFFSETS / 4 - centres(result.shift_kernels)).round()
    assert_close(centres(result.shift_kernels), OFFSETS / 4 - whole, atol=0.02, rtol=0)
    rows, columns = whole[3].long().tolist()
    expected = torch.zeros_like(clear[3, 0])
    expected[:-rows, :-columns] = True
    expected[30 - rows, 40 - columns] = False
    assert torch.equal(result.qms[0, 3], expected)
    assert torch.equal(result.lrs_mask, result.qms)


def test_whole_pixels_are_moved_untouched():
    frames = sampled(photograph(), 4, torch.tensor([[0, 0], [9, -3]]))
    result = RegisterFrames(masks=None, reference=0, subpixel=False)(
        Entry(lrs=frames.transpose(0, 1))
    )
    assert torch.equal(result.lrs[:, 1, :-2, 1:], frames[1, :, 2:, :-1])
    assert not centres(result.shift_kernels).any()


@pytest.mark.parametrize("code", [1, 2, 5])
def test_turning_the_result_is_registering_the_turned_frames(code):
    frames, clear = weathered(sampled(photograph()[:1], 4, OFFSETS[[0, 2, 6]]))
    turned = RegisterFrames(reference=0)(
        entry_of(flip_rotate(frames, code), flip_rotate(clear, code))
    )
    result = RegisterFrames(reference=0)(entry_of(frames, clear))
    for field in "lrs", "qms", "shift_kernels":
        assert_close(turned[field], flip_rotate(result[field], code), atol=5e-3, rtol=0)


def test_what_is_masked_or_padding_reaches_nothing_clear():
    frames, clear = weathered(sampled(photograph(), 4))
    expected = RegisterFrames()(entry_of(frames, clear))
    frames = torch.cat([torch.rand_like(frames[:1]), frames.masked_fill(~clear, torch.nan)])
    alphas = torch.tensor([0.0] + [1] * len(clear))
    result = RegisterFrames()(entry_of(frames, torch.cat([clear[:1], clear]), alphas=alphas))
    assert not result.qms[:, 0].any()
    assert torch.equal(result.qms[:, 1:], expected.qms)
    assert_close(
        result.lrs[:, 1:].masked_select(expected.qms), expected.lrs.masked_select(expected.qms)
    )


@pytest.mark.parametrize("useless", [torch.rand, torch.ones])
def test_a_clearest_frame_that_shows_nothing_stays_and_misleads_no_other(useless):
    frames, clear = weathered(sampled(photograph(), 4))
    frames[0], clear[0] = useless(frames[0].shape), True
    shifts = find_shifts(frames, clear)
    assert shifts[0].isnan().all()
    assert_close(shifts[1:] - shifts[1], (OFFSETS[1:] - OFFSETS[1]) / 4, atol=0.05, rtol=0)
    assert_close(RegisterFrames()(entry_of(frames, clear)).lrs[:, 0], frames[0])


def test_frames_without_common_ground_are_joined_through_others():
    frames = sampled(photograph(), 4, OFFSETS[:5])
    clear = torch.zeros_like(frames[:, :1], dtype=torch.bool)
    clear[:3, :, :, :40], clear[3, :, :, 16:60], clear[4, :, :, 46:] = True, True, True
    shifts = find_shifts(frames, clear)
    assert_close(shifts - shifts[0], OFFSETS[:5] / 4, atol=0.15, rtol=0)


@pytest.mark.parametrize("shape", [(1, 1, 20, 20), (1, 3, 1, 2), (2, 2, 5, 4)])
@pytest.mark.parametrize("clear", [True, False])
def test_a_stack_with_nothing_to_go_by_is_kept(shape, clear):
    entry = Entry("a", lrs=torch.rand(shape), qms=torch.full(shape, clear))
    assert_close(RegisterFrames()(entry).lrs, entry.lrs, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("options", "fields", "message"),
    [
        ({}, {"lrs": {"red": torch.rand(1, 2, 8, 8)}}, "StackBands"),
        ({}, {"lrs": torch.rand(1, 2, 8, 8)}, "masks of RegisterFrames must be null, or"),
        ({}, {"lrs": torch.rand(1, 2, 8, 8), "qms": torch.ones(1, 3, 8, 8)}, "for each frame"),
        ({"masks": None, "reference": 2}, {"lrs": torch.rand(1, 2, 8, 8)}, "only 2 frame"),
    ],
)
def test_bad_input_is_explained(options, fields, message):
    with pytest.raises(UserError, match=message):
        RegisterFrames(**options)(Entry("a", **fields))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_changes_nothing(dtype, device):
    frames, clear = (each.to(device) for each in weathered(sampled(photograph(), 4)))
    entry = Entry(lrs=frames.transpose(0, 1), qms=clear.transpose(0, 1))
    with torch.autocast(device.type, dtype):
        result = RegisterFrames()(entry)
    assert_close(dict(result), dict(RegisterFrames()(entry)))
