"""mmcv's ops on seeded inputs. `python -m support.ops` stores what the compiled ones give."""

import numpy as np
import torch

from support import FIXTURES

COMPILED = FIXTURES / 'compiled_ops.pth'


def results(device='cpu'):
    from mmcv import ops

    random = np.random.RandomState(0)

    def draw(*shape, scale=1.0):
        return torch.tensor(random.rand(*shape) * scale, dtype=torch.float32, device=device)

    def with_gradients(op, *inputs):
        inputs = [each.requires_grad_() for each in inputs]
        output = op(*inputs)
        return [output.detach(), *torch.autograd.grad(output.square().sum(), inputs)]

    corners = draw(60, 2, scale=12)
    boxes, scores = torch.cat([corners, corners + 1 + draw(60, 2, scale=6)], 1), draw(60)
    rois = torch.cat([torch.arange(6, device=device)[:, None] % 2, boxes[:6]], 1)
    found = {f'nms {offset}': list(ops.nms(boxes, scores, 0.3, offset)) for offset in (0, 1)}
    for ratio, aligned in ((0, True), (2, False)):
        layer = ops.RoIAlign(3, 0.5, ratio, aligned=aligned)
        found[f'roi_align {ratio}'] = with_gradients(
            lambda x, f=layer: f(x, rois), draw(2, 2, 9, 9)
        )
    # Stride, padding, dilation, groups and offset groups.
    for geometry, side in (((1, 1, 1, 1, 1), 5), ((2, 2, 2, 2, 2), 3)):
        x, weight = draw(2, 4, 5, 5), draw(2, 4 // geometry[3], 3, 3)
        offset, mask = (draw(2, n * geometry[4], side, side) for n in (18, 9))
        found[f'deform_conv {geometry}'] = with_gradients(
            lambda *inputs, g=geometry: ops.deform_conv2d(*inputs, *g), x, offset, weight
        )
        found[f'modulated_deform_conv {geometry}'] = with_gradients(
            lambda *inputs, g=geometry: ops.modulated_deform_conv2d(*inputs, *g),
            *(x, offset, mask, weight, draw(2)),
        )
    return found


if __name__ == '__main__':
    torch.save(results(), COMPILED)
