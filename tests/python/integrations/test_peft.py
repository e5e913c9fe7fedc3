"""PEFT's adapters on a quantized model, and quantizing a model that has them."""

import copy

import pytest
import torch
from language_models import TOKENS, load, logits, make
from transformers import AutoModelForSequenceClassification, Trainer, TrainingArguments

import hemibit as hb
from hemibit.quantize.convert import recipes_of

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out", "ignore:.* reads .* in its forward pass")


@pytest.fixture
def peft(needs):
    return needs("peft")


@pytest.fixture
def adapt(peft):
    def adapt(model, **options):
        torch.manual_seed(1)
        options = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False} | options
        return peft.get_peft_model(model, peft.LoraConfig(**options)).eval()

    return adapt


def quantized(kind="llama", recipe="fp8-a16"):
    model = make(kind, torch.float32)
    hb.quantize_(model, recipe)
    return model


def dense_twin(model):
    twin = copy.deepcopy(model)
    hb.dequantize_(twin)
    return twin


def distance(a, b):
    return float((a - b).norm() / b.norm())


@pytest.mark.parametrize(
    "options", [{}, {"use_dora": True}, {"use_dora": True, "lora_dropout": 0.1}], ids=str
)
def test_an_adapter_trains_as_on_the_dequantized_model(adapt, options):
    model = quantized()
    gradients = []
    for each in (adapt(dense_twin(model), **options), adapt(model, **options)):
        torch.manual_seed(2)
        each.train()(input_ids=TOKENS, labels=TOKENS).loss.backward()
        gradients.append(torch.cat([p.grad.flatten() for p in each.parameters() if p.requires_grad]))
    assert distance(*gradients) < 1e-3


@pytest.mark.parametrize("start", ["pissa", "olora"])
def test_an_initialization_that_rewrites_the_base_keeps_the_model(adapt, start):
    model = quantized()
    expected, weight = logits(model), model.model.layers[0].mlp.up_proj.dequantize()
    tuned = adapt(model, init_lora_weights=start, lora_alpha=4)
    assert distance(model.model.layers[0].mlp.up_proj.base_layer.dequantize(), weight) > 0.1
    assert distance(logits(tuned), expected) < 0.06


@pytest.mark.parametrize("adapter_first", [False, True])
@pytest.mark.parametrize("options", [{}, {"use_dora": True}], ids=str)
@pytest.mark.parametrize("safe", [False, True])
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_merging_keeps_the_adapter(adapt, kind, safe, options, adapter_first):
    if adapter_first:
        tuned = adapt(make(kind, torch.float32), **options)
        hb.quantize_(tuned, "fp8-a16")
    else:
        tuned = adapt(quantized(kind), **options)
    expected = logits(tuned)
    assert distance(logits(dense_twin(tuned).merge_and_unload(safe_merge=safe)), expected) < 1e-4
    with tuned.disable_adapter():
        without = logits(tuned)
    merged = tuned.merge_and_unload(safe_merge=safe)
    assert len(recipes_of(merged)) == (14 if kind == "llama" else 8)
    assert distance(logits(merged), expected) < 0.25 * distance(without, expected)


def test_quantizing_leaves_an_adapter_to_train_and_save(peft, adapt, tmp_path):
    base = make(dtype=torch.float32)
    tuned = adapt(copy.deepcopy(base))
    expected, trainable = logits(tuned), [p for p in tuned.parameters() if p.requires_grad]
    report = hb.quantize_(tuned, "fp8", lambda _, name: "layers" in name)
    assert len(report.converted) == 14
    assert [id(p) for p in tuned.parameters() if p.requires_grad] == list(map(id, trainable))
    tuned.save_pretrained(tmp_path)
    assert torch.equal(logits(peft.PeftModel.from_pretrained(base, tmp_path)), expected)


def test_an_adapter_loads_and_saves_through_transformers(peft, adapt, tmp_path):
    make(dtype=torch.float32).save_pretrained(tmp_path / "dense")
    options = {"quantization_config": hb.HemibitConfig("fp6")}
    tuned = adapt(load(tmp_path / "dense", **options))
    tuned.save_pretrained(tmp_path / "adapter")
    attached = load(tmp_path / "dense", **options)
    attached.load_adapter(str(tmp_path / "adapter"))
    attached.save_pretrained(tmp_path / "again")
    for model in (
        attached,
        load(str(tmp_path / "adapter"), **options),
        peft.PeftModel.from_pretrained(load(tmp_path / "dense", **options), tmp_path / "again"),
    ):
        assert len(recipes_of(model)) == 14
        assert torch.equal(logits(model), logits(tuned))


def test_a_classifier_trains_its_head_beside_an_adapter(peft, adapt, tmp_path):
    make(pad_token_id=0).save_pretrained(tmp_path / "lm")
    AutoModelForSequenceClassification.from_pretrained(tmp_path / "lm").save_pretrained(tmp_path / "dense")
    model = AutoModelForSequenceClassification.from_pretrained(
        tmp_path / "dense", quantization_config=hb.HemibitConfig()
    )
    rows = model.model.layers[0].mlp.up_proj.weight.rows()
    model = peft.prepare_model_for_kbit_training(model)
    assert {p.dtype for p in model.parameters()} == {torch.float32}
    assert torch.equal(model.model.layers[0].mlp.up_proj.weight.rows(), rows)
    tuned = adapt(model, task_type="SEQ_CLS")
    tuned(input_ids=TOKENS, labels=torch.tensor([1])).loss.backward()
    assert model.score.modules_to_save["default"].weight.grad.any()


@pytest.mark.parametrize("adapter_first", [False, True])
@pytest.mark.parametrize("recipe", ["fp8", "fp8-sparse-act"])
def test_an_adapter_in_a_squared_relu_block_sees_the_activations(adapt, recipe, adapter_first):
    model = make("arcee", torch.float32)
    block = model.model.layers[0].mlp
    x = torch.randn(5, 64)
    with torch.no_grad():
        hidden = block.act_fn(block.up_proj(x))
        steps = [lambda: hb.quantize_(model, recipe), lambda: adapt(model, target_modules=["down_proj"])]
        for step in steps[:: -1 if adapter_first else 1]:
            step()
        seen = []
        block.down_proj.lora_A["default"].register_forward_pre_hook(lambda _, args: seen.extend(args))
        block(x)
        base = block.down_proj.base_layer
        kept = hb.sparse.prune(hidden) if recipe == "fp8-sparse-act" else hidden
        assert base.recipe.name == recipe
        assert distance(seen[0], hidden) < 0.1
        assert distance(base(hidden), kept @ base.dequantize().T) < 0.05


def test_the_trainer_trains_saves_and_resumes_an_adapter(adapt, tmp_path):
    def train(steps, **options):
        tuned = adapt(quantized(), init_lora_weights=True)
        settings = TrainingArguments(
            tmp_path,
            max_steps=steps,
            save_steps=2,
            use_cpu=True,
            gradient_checkpointing=True,
            report_to=[],
            learning_rate=1e-2,
            lr_scheduler_type="constant",
            disable_tqdm=True,
        )
        Trainer(tuned, settings, train_dataset=[{"input_ids": TOKENS[0], "labels": TOKENS[0]}] * 8).train(
            **options
        )
        return tuned.eval()(input_ids=TOKENS, labels=TOKENS).loss.item()

    first = train(2)
    resumed = train(4, resume_from_checkpoint=True)
    assert resumed < first
    assert resumed == pytest.approx(train(4), rel=1e-4)
