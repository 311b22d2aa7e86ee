import pytest
import torch
from torch import nn

from mmavg.averaging.batchnorm import refresh_batchnorm


@pytest.mark.parametrize('layer_class', [nn.BatchNorm1d, nn.SyncBatchNorm])
def test_statistics_become_the_mean_over_the_batches(layer_class):
    batches = torch.randn(5, 8, 3, generator=torch.Generator().manual_seed(0))
    layer = layer_class(3).eval()
    layer.running_mean.fill_(9)
    layer.num_batches_tracked.fill_(70)
    refresh_batchnorm(layer, batches, layer)
    torch.testing.assert_close(layer.running_mean, batches.mean((0, 1)))
    torch.testing.assert_close(layer.running_var, batches.var(1).mean(0))
    assert (layer.training, layer.momentum, layer.num_batches_tracked) == (False, 0.1, 70)


class Naive(nn.BatchNorm1d):
    """Updates its statistics by itself, as MMDetection3D's naive SyncBN does."""

    def forward(self, x):
        self.running_mean += self.momentum * (x.mean(0) - self.running_mean)
        self.running_var += self.momentum * (x.var(0) - self.running_var)


def test_a_layer_that_multiplies_by_its_momentum_is_refreshed():
    batches = torch.randn(5, 8, 3, generator=torch.Generator().manual_seed(0))
    layer = Naive(3)
    layer.running_var.fill_(torch.inf)
    refresh_batchnorm(layer, batches, layer)
    torch.testing.assert_close(layer.running_mean, batches.mean((0, 1)))
    torch.testing.assert_close(layer.running_var, batches.var(1).mean(0))


@pytest.mark.slow
def test_a_compiled_forward_is_not_compiled_again_for_each_batch():
    graphs, layer = [], nn.Sequential(nn.BatchNorm1d(3))
    compiled = torch.compile(layer, backend=lambda graph, _: graphs.append(graph) or graph)
    batches = torch.randn(6, 8, 3)
    compiled(batches[0])
    refresh_batchnorm(layer, batches, compiled)
    assert len(graphs) <= 2
    torch.testing.assert_close(layer[0].running_mean, batches.mean((0, 1)))
