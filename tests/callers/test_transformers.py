"""transformers' own DiNAT, unchanged. `make test-callers` installs transformers and runs this."""

import pytest
import torch
from torch.testing import assert_close

from pytest_natten.suite import oracle

pytestmark = pytest.mark.slow


@pytest.fixture
def dinat():
    pytest.importorskip("transformers", reason="`make test-callers` installs it")
    from transformers.models.dinat import modeling_dinat

    return modeling_dinat


@pytest.fixture
def model(dinat):
    torch.manual_seed(0)
    config = dinat.DinatConfig(
        embed_dim=16,
        depths=[2, 2],
        num_heads=[2, 4],
        kernel_size=3,
        dilations=[[1, 3], [1, 2]],  # the second stage's map is smaller than its last window
        drop_path_rate=0.0,
        num_labels=5,
        initializer_range=0.2,
    )
    model = dinat.DinatForImageClassification(config).double()
    for name, parameter in model.named_parameters():
        if name.endswith("rpb"):
            torch.nn.init.normal_(parameter)  # zeros would hide a wrong index
    return model


def train_step(model):
    images = torch.randn(2, 3, 40, 52, dtype=torch.float64, generator=torch.Generator().manual_seed(1))
    result = model(images, labels=torch.tensor([1, 3]))
    return result.logits, torch.autograd.grad(result.loss, list(model.parameters()))


def test_dinat_matches_the_same_model_on_the_oracle(dinat, model, monkeypatch):
    assert dinat.natten2dqkrpb.__module__ == dinat.natten2dav.__module__ == "natten.functional"
    results = train_step(model)
    monkeypatch.setattr(dinat, "natten2dqkrpb", lambda q, k, rpb, *window: oracle.qk(q, k, *window, bias=rpb))
    monkeypatch.setattr(dinat, "natten2dav", oracle.av)
    assert_close(results, train_step(model))


def test_dinat_compiles_without_a_graph_break(model):
    torch.compiler.reset()
    assert_close(train_step(torch.compile(model, backend="aot_eager", fullgraph=True)), train_step(model))
