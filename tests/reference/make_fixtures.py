"""Remakes tests/fixtures: tiny jobs, and what transformers, PEFT and bitsandbytes make of them on a CPU."""

import copy
import json
import math
import random
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import bitsandbytes.functional as bnb
import peft
import torch
import transformers
from accelerate.utils import convert_outputs_to_fp32
from safetensors.torch import load_file, save_file

import experts
import fp8
import mxfp4
import optimizers
import preferences
from case import Case, Lora, Model, Quantize, Saved
from cases import CASES

FIXTURES = Path(__file__).resolve().parent.parent / "fixtures"
UNTRAINED = -100
OVERRIDES: Any = torch.library.Library("bitsandbytes", "IMPL")
Record = dict[str, list[int]]


def write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")


def pickle_model(folder: Path, zipped: bool) -> None:
    tensors = transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict()
    (folder / "model.safetensors").unlink()
    if zipped:
        torch.save(tensors, folder / "pytorch_model.bin")
        return
    files = {name: f"pytorch_model-0000{number % 2 + 1}-of-00002.bin" for number, name in enumerate(tensors)}
    for file in set(files.values()):
        shard = {name: tensor for name, tensor in tensors.items() if files[name] == file}
        torch.save(shard, folder / file, _use_new_zipfile_serialization=False)
    write_json(folder / "pytorch_model.bin.index.json", {"metadata": {}, "weight_map": files})


def auto_class(config: Any) -> Any:
    """A multimodal model is loaded whole, as it is served."""
    is_multimodal = config.get_text_config() is not config
    return transformers.AutoModelForImageTextToText if is_multimodal else transformers.AutoModelForCausalLM


def write_model(model: Model, folder: Path) -> None:
    """The weights are large enough that attention is far from uniform, and no bias is 0 nor any norm's weight 1."""
    settings = transformers.AutoConfig.for_model(model.family, **copy.deepcopy(model.config))
    network = auto_class(settings).from_config(settings)
    torch.manual_seed(model.seed)
    for name, weight in network.named_parameters():
        if weight.ndim >= 2:
            torch.nn.init.normal_(weight, std=1.3 * weight.shape[-1] ** -0.5)
        else:
            torch.nn.init.normal_(weight, mean=float(name.endswith(("weight", "scale"))), std=0.2)
    for name, buffer in network.named_buffers():
        if name.endswith(("layer_scalar", "expert_bias", "e_score_correction_bias")):
            buffer += 0.2 * torch.randn_like(buffer)
    network.to(getattr(torch, model.dtype))
    network.save_pretrained(folder, max_shard_size=model.shard_bytes, save_original_format=not model.fused)
    (folder / "generation_config.json").unlink()
    if model.published_buffers:
        tensors = {name.split(".", 1)[1]: tensor for name, tensor in load_file(folder / "model.safetensors").items()}
        tensors.update({name: torch.ones(1, 1, 2, 2) for name in model.published_buffers})
        save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    if keys := model.published_keys:
        config = json.loads((folder / "config.json").read_text()) | keys
        write_json(folder / "config.json", {key: it for key, it in config.items() if it is not None or key not in keys})
    if model.fp8_block is not None:
        fp8.save(folder, model.fp8_block)
    if model.old_spelling:
        config = json.loads((folder / "config.json").read_text())
        scaling = config.pop("rope_parameters")
        config.update(torch_dtype=config.pop("dtype"), rope_theta=scaling.pop("rope_theta"))
        if model.family == "gpt_neox":
            config.update(rotary_emb_base=config.pop("rope_theta"), rotary_pct=scaling.pop("partial_rotary_factor"))
        if scaling["rope_type"] != "llama3":
            scaling["type"] = scaling.pop("rope_type")
        config["rope_scaling"] = None if scaling.get("type") == "default" else scaling
        del config["transformers_version"]
        write_json(folder / "config.json", config)


def write_records(path: Path, count: int, vocabulary: int, draw: random.Random) -> list[Record]:
    """Of every five records, three have a masked prompt, one is trained whole and one has masks all over."""
    records = []
    for number in range(count):
        ids = [draw.randrange(vocabulary) for _ in range(2 if number == 3 else draw.randint(9, 41))]
        prompt = 0 if number % 5 == 3 else draw.randint(1, len(ids) // 2)
        masked = [at < prompt or (number % 5 == 1 and at % 3 == 0) for at in range(len(ids))]
        records.append({"input_ids": ids, "labels": [UNTRAINED if m else i for i, m in zip(ids, masked, strict=True)]})
    path.write_text("".join(json.dumps(record, separators=(",", ":")) + "\n" for record in records))
    return records


def load_model(source: Path, quantize: Quantize | None, **settings: Any) -> Any:
    options: dict[str, Any] = {}
    if quantize:
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type=quantize.codebook,
            bnb_4bit_use_double_quant=quantize.double,
            bnb_4bit_compute_dtype=torch.float32,
            **settings,
        )
    config = transformers.AutoConfig.from_pretrained(source)
    # The default kernel leaves out the cap.
    if getattr(config, "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"
    return auto_class(config).from_pretrained(source, dtype=torch.float32, device_map="cpu", **options)


def save_quantized(folder: Path, quantize: Quantize | None, saved: Saved) -> None:
    skip = list(saved.skip) if saved.skip else None
    network = load_model(folder, quantize, bnb_4bit_quant_storage=saved.storage, llm_int8_skip_modules=skip)
    shutil.rmtree(folder)
    network.save_pretrained(folder)
    (folder / "generation_config.json").unlink()


def load_base(case: Case, folder: Path) -> Any:
    source, quantize = (folder / case.model_source).resolve(), None if case.saved else case.quantize
    base = load_model(source, quantize)
    if quantize and quantize.double:
        require_nearest_scales(base, load_file(source / "model.safetensors"))
    if case.lora and case.lora.experts:
        experts.unfuse(base, case.quantize)
    if case.added_tokens:
        torch.manual_seed(3)
        base.resize_token_embeddings(base.config.vocab_size + case.added_tokens)
    return base


def require_nearest_scales(base: Any, weights: dict[str, Any]) -> None:
    """bitsandbytes codes about one scale in 1,000 a step off the nearest, which ftc does not copy."""
    for name, weight in base.named_parameters():
        if state := getattr(weight, "quant_state", None):
            exact = bnb.quantize_4bit(weights[name].float(), blocksize=state.blocksize)[1].absmax
            shares = (exact - state.offset) / state.state2.absmax.repeat_interleave(256)[: len(exact)]
            nearest = (shares[:, None] - state.state2.code).abs().argmin(dim=1)
            if not torch.equal(nearest, state.absmax.long()):
                raise SystemExit(f"{name} has a scale that is not the nearest; give its model another seed")


def write_start(case: Case, lora: Lora, folder: Path) -> None:
    """An adapter as if part trained: B is not zero, and the modules saved whole differ from the base's."""
    base = load_base(case, folder)
    tables = [base.get_input_embeddings()] + [base.get_output_embeddings()] * (not base.config.tie_word_embeddings)
    vocabulary = base.config.get_text_config().vocab_size
    new_ids = list(range(vocabulary - case.added_tokens, vocabulary))
    new_rows = {name: new_ids for name, module in base.named_modules() if module in tables and new_ids}
    targets: str | list[str] = "all-linear" if lora.targets == ("all-linear",) else list(lora.targets)
    if base.config.get_text_config() is not base.config:
        linear = [name for name, module in base.named_modules() if isinstance(module, torch.nn.Linear)]
        targets = [name for name in linear if "language_model." in name]
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.rank,
        lora_alpha=lora.alpha,
        target_modules=targets,
        use_rslora=lora.rslora,
        use_dora=lora.dora,
        trainable_token_indices=new_rows or None,
        modules_to_save=list(lora.train_also) or None,
        ensure_weight_tying="embed_tokens" in lora.train_also and base.config.tie_word_embeddings,
    )
    torch.manual_seed(1)
    network = peft.get_peft_model(base, config)
    for weight in trainable(network).values():
        weight.data += 0.05 * torch.randn_like(weight)
    network.save_pretrained(folder / "start", save_embedding_layers=case.name in ("added-tokens", "lora-tables"))
    (folder / "start/README.md").unlink()
    saved = json.loads((folder / "start/adapter_config.json").read_text())
    # PEFT writes an absolute path, and its targets in the order of a set.
    saved.update(base_model_name_or_path=case.model_source, target_modules=sorted(saved["target_modules"]))
    write_json(folder / "start/adapter_config.json", saved)


def mix_precision(network: Any) -> None:
    """As FSDP's `param_dtype` does, and ftc: the masters stay in f32, and the model runs on bf16 copies of them."""
    for module in network.modules():
        if hasattr(module, "compute_dtype"):
            module.compute_dtype = torch.bfloat16
    plain = copy.copy(network)

    def forward(**batch: Any) -> Any:
        copies = {name: weight.bfloat16() for name, weight in plain.named_parameters() if weight.is_floating_point()}
        return torch.func.functional_call(plain, copies, kwargs=batch)

    network.forward = convert_outputs_to_fp32(forward)


def trainable(network: Any) -> dict[str, Any]:
    return {name: weight for name, weight in network.named_parameters() if weight.requires_grad}


def count_scored(records: list[Record]) -> int:
    return sum(label != UNTRAINED for record in records for label in record["labels"][1:])


def mean_loss(network: Any, records: list[Record]) -> Any:
    """The mean over all the trained tokens. Each record runs alone, so there is no padding."""
    scored = count_scored(records)
    batches = [{key: torch.tensor([ids]) for key, ids in record.items()} for record in records]
    return sum(network(**batch, num_items_in_batch=scored, use_cache=False).loss for batch in batches)


def step_loss(case: Case, network: Any, records: list[Record]) -> Any:
    """Each pass's balancing loss counts by its share of the trained tokens."""
    loss = mean_loss(network, records)
    for start in range(0, len(records), case.micro_batch) if case.router_loss else ():
        own = records[start : start + case.micro_batch]
        loss = loss + case.router_loss * count_scored(own) / count_scored(records) * experts.balancing_loss(
            network, own
        )
    return loss


def train(case: Case, network: Any, records: list[Any]) -> list[dict[str, float]]:
    size = case.micro_batch * case.accumulate
    batches = [records[start : start + size] for start in range(0, len(records), size)] * case.epochs
    steppers = optimizers.for_case(case, trainable(network))
    name = "constant_with_warmup" if case.schedule == "Constant" else case.schedule.lower()
    schedules = [transformers.get_scheduler(name, optimizer, case.warmup, len(batches)) for optimizer in steppers]
    steps = []
    for step, batch in enumerate(batches, start=1):
        if case.objective:
            loss, tokens = preferences.mean_loss(case.objective, network, batch), sum(it.tokens() for it in batch)
        else:
            loss, tokens = step_loss(case, network, batch), sum(len(record["input_ids"]) for record in batch)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(trainable(network).values(), case.clip or float("inf"))
        lr = schedules[0].get_last_lr()[0]
        steps.append({"step": step, "loss": loss.item(), "grad_norm": norm.item(), "lr": lr, "tokens": tokens})
        for optimizer, schedule in zip(steppers, schedules, strict=True):
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
    return steps


def write_case(case: Case, folder: Path) -> None:
    folder.mkdir()
    (folder / "job.ron").write_text(case.ron())
    if isinstance(case.model, Model):
        write_model(case.model, folder / "model")
    coded = mxfp4.draw_experts(folder / "model") if isinstance(case.model, Model) and case.model.mxfp4 else {}
    if case.saved:
        save_quantized(folder / "model", case.quantize, case.saved)
    network = load_base(case, folder)
    if case.lora:
        write_start(case, case.lora, folder)
        network = peft.PeftModel.from_pretrained(network, folder / "start", is_trainable=True)
    if case.precision == "Bf16":
        mix_precision(network)
    draw, vocabulary = random.Random(case.name.removesuffix("-bf16")), network.config.get_text_config().vocab_size
    records: list[Any]
    if case.objective:
        if isinstance(case.model, Model):
            preferences.write_tokenizer(folder / "model", vocabulary)
        records = preferences.write_records(folder / "records.jsonl", case.records, case.objective, network, draw)
    else:
        records = write_records(folder / "records.jsonl", case.records, vocabulary, draw)
    expected: dict[str, object] = {"steps": train(case, network.train(), records)}
    if case.eval_records:
        held_out = write_records(folder / "eval.jsonl", case.eval_records, vocabulary, draw)
        expected["eval_loss"] = mean_loss(network.eval(), held_out).item()
    write_json(folder / "expected.json", expected)
    if isinstance(case.model, Model) and case.model.fused:
        # Without this record of how it was loaded, a model is saved in the default layout.
        network._weight_conversions = None
    with tempfile.TemporaryDirectory() as export:
        network.save_pretrained(export, **({"save_embedding_layers": False} if case.lora else {}))
        (tensors,) = Path(export).glob("*.safetensors")
        shutil.copyfile(tensors, folder / "expected.safetensors")
    if coded:
        mxfp4.save_codes(folder / "model", coded)
    # Last, since transformers no longer loads the legacy format.
    if isinstance(case.model, Model) and case.model.pickled:
        pickle_model(folder / "model", case.model.pickled == "zip")


def write_codec(path: Path) -> None:
    """Each sample codes a prefix of `values`, and is named `codebook-block-length`, then `-double` if it is."""
    torch.manual_seed(2)
    tensors = {name: bnb.get_4bit_type(name, device="cpu") for name in ("nf4", "fp4")}
    values = torch.randn(8463) * torch.rand(8463).exp()
    # A block of zeros; then, under a scale of 1, every midpoint of both tables and the floats on either side of it.
    tables = [table.sort().values for table in tensors.values()]
    ties = torch.cat([(table[:-1] + table[1:]) / 2 for table in tables])
    values[:128] = 0
    values[128:256] = 1
    for start, side in ((128, ties), (160, ties.nextafter(ties + 1)), (192, ties.nextafter(ties - 1))):
        values[start : start + len(ties)] = side
    tensors.update(values=values, scale_map=bnb.create_dynamic_map())
    samples = [("nf4", 32, 8463, True), ("nf4", 64, 1024, False), ("fp4", 64, 1161, False), ("fp4", 128, 1000, True)]
    for codebook, block, length, double in samples:
        name = f"{codebook}-{block}-{length}{'-double' if double else ''}"
        options = {"A": values[None, :length], "blocksize": block, "quant_type": codebook}
        codes, state = bnb.quantize_4bit(**options, compress_statistics=double)
        tensors[f"{name}.codes"] = codes.flatten()
        tensors[f"{name}.absmax"] = bnb.quantize_4bit(**options)[1].absmax
        tensors[f"{name}.decoded"] = bnb.dequantize_4bit(codes, state).flatten()
        if double:
            tensors[f"{name}.bytes"] = state.absmax
            tensors[f"{name}.nested"] = torch.cat([state.state2.absmax, state.offset.reshape(1)])
    save_file(tensors, path)


def decode_as_one_row() -> None:
    """With AVX-512, bitsandbytes takes the wrong scales for a matrix whose rows end inside a block."""
    name = "bitsandbytes::dequantize_4bit"
    kernel = torch.library.get_kernel(name, "CPU")

    def decode(keys: Any, codes: Any, scales: Any, block: int, codebook: str, shape: list[int], dtype: Any) -> Any:
        return kernel.call_boxed(keys, codes, scales, block, codebook, [1, math.prod(shape)], dtype).view(shape)

    OVERRIDES.impl(name, decode, "CPU", with_keyset=True, allow_override=True)


def main(names: list[str]) -> None:
    torch.set_num_threads(1)
    decode_as_one_row()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as draft:
        wanted = [case for case in CASES if case.name in names or not names]
        for case in [case for case in CASES if any(case in (other, other.model) for other in wanted)]:
            write_case(case, Path(draft) / case.name)
        write_codec(Path(draft) / "codec.safetensors")
        if not names:
            for spec in list(FIXTURES.glob("*/job.ron")):
                if not spec.read_text().startswith("// As TRL"):
                    shutil.rmtree(spec.parent)
        for name in names or [path.name for path in Path(draft).iterdir()]:
            shutil.rmtree(FIXTURES / name, ignore_errors=True)
            shutil.move(Path(draft) / name, FIXTURES / name)


if __name__ == "__main__":
    main(sys.argv[1:])
