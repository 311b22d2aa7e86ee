import pytest
import torch
from support import has_onedl_s_fork, ops

from mmavg.compat import use_torchvision_ops

pytestmark = pytest.mark.det
DEVICES = ['cpu', pytest.param('cuda', marks=pytest.mark.cuda)]


@pytest.fixture
def stand_ins():
    if not use_torchvision_ops():
        pytest.skip('compiled ops are in use')


@pytest.mark.parametrize('device', DEVICES)
def test_outputs_and_gradients_are_those_of_compiled_mmcv(device):
    """With compiled mmcv this checks the stored values, and without it the stand-ins."""
    expected = torch.load(ops.COMPILED, weights_only=True)
    torch.testing.assert_close(
        ops.results(device), expected, rtol=1e-3, atol=1e-4, check_device=False
    )


@pytest.mark.parametrize('device', DEVICES)
def test_focal_loss_is_mmdetection_s_formula(stand_ins, device):
    from mmcv.ops import sigmoid_focal_loss
    from mmdet.models.losses.focal_loss import py_sigmoid_focal_loss

    logits = torch.linspace(-3, 3, 12, device=device).view(4, 3)
    labels = torch.tensor([0, 3, 2, 1], device=device)
    targets = torch.nn.functional.one_hot(labels, 4)[:, :3]
    expected = py_sigmoid_focal_loss(logits, targets, gamma=1.5, alpha=0.3, reduction='none')
    torch.testing.assert_close(sigmoid_focal_loss(logits, labels, 1.5, 0.3, None, 'none'), expected)


def test_any_other_op_names_itself_and_the_mmcv_to_install(stand_ins):
    from mmcv.ops import soft_nms

    remedy = 'pip install .* onedl-mmcv$' if has_onedl_s_fork() else 'full mmcv'
    with pytest.raises(NotImplementedError, match=f'softnms.*{remedy}'):
        soft_nms(torch.rand(2, 4), torch.rand(2))


@pytest.mark.compiled
def test_compiled_ops_are_left_alone():
    from mmcv import _ext

    assert not use_torchvision_ops() and _ext.__file__


def test_a_layer_that_imported_an_op_by_name_gets_the_stand_in(stand_ins):
    from mmcv.ops import SAConv2d

    deformed, plain = (SAConv2d(2, 2, 3, padding=1, use_deform=flag) for flag in (True, False))
    plain.load_state_dict(deformed.state_dict(), strict=False)
    image = torch.rand(1, 2, 5, 5)
    torch.testing.assert_close(deformed(image), plain(image))  # Its offsets start at zero.
