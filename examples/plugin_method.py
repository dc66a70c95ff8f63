"""A method of your own: a Linear layer's backward pass by sparse matrix products. Benchmark it with

regrad bench --model mlp --method examples/plugin_method.py:SparseProducts --method auto
"""

import torch
from torch import nn

import regrad


class SparseProducts(regrad.CustomMethod):
    def refusal(self, job):
        if not isinstance(job.layer, nn.Linear):
            return "it takes only Linear layers"
        if job.dtype not in (torch.float32, torch.float64):
            return "it takes only float32 and float64"
        return None

    def gradients(self, call, grad, needs):
        selection = call.select(grad)
        for_input, for_weight = selection.input.of(grad), selection.weight.of(grad)
        return regrad.Gradients(
            input=for_input.to_sparse() @ call.weight if needs.input else None,
            weight=for_weight.T.to_sparse() @ call.input if needs.weight else None,
            bias=(grad if call.exact_bias else for_weight).sum(0),
        )


if __name__ == "__main__":
    model = nn.Sequential(nn.Linear(20, 30), nn.ReLU(), nn.Linear(30, 10))
    with regrad.register_method("sparse", SparseProducts()):
        report = regrad.verify(model, regrad.TopK(k=3), torch.randn(8, 20), method="sparse")
    assert report.ok
    print(report)
