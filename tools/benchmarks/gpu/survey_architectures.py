"""The architectures of transformers that survey.py tries, each with its batches.

Only sizes are changed from the library's defaults, with the ids of special tokens that a small
vocabulary lacks. Dropout, dropped layers, the cache and the kind of attention stay as they are.
"""

import dataclasses
import importlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import transformers

ROWS, TOKENS, TARGET_TOKENS, VOCABULARY, PIXELS, CLASSES = 4, 32, 16, 256, 64, 2
# The ids below this are left for special tokens.
FIRST_WORD = 8
IGNORED = -100

Batch = dict[str, np.ndarray[Any, Any]]
Random = np.random.Generator

# Each size under all the names that configurations have for it.
SIZES = {
    name: size
    for size, names in [
        (VOCABULARY, "vocab_size decoder_vocab_size"),
        (64, "hidden_size d_model n_embd dim word_embed_proj_dim pooler_hidden_size"),
        (128, "intermediate_size d_ff ffn_dim encoder_ffn_dim decoder_ffn_dim hidden_dim"),
        (32, "moe_intermediate_size shared_expert_intermediate_size embedding_size"),
        (2, "num_hidden_layers num_layers n_layer n_layers num_decoder_layers"),
        (2, "encoder_layers decoder_layers encoder_num_hidden_layers decoder_num_hidden_layers"),
        (4, "num_attention_heads num_heads n_head n_heads"),
        (4, "encoder_attention_heads decoder_attention_heads"),
        (2, "num_key_value_heads num_experts_per_tok"),
        (16, "head_dim d_kv"),
        (8, "num_experts num_local_experts n_routed_experts"),
        (PIXELS, "image_size"),
    ]
    for name in names.split()
}


def mask(random: Random, length: int, is_padded: bool) -> np.ndarray[Any, Any]:
    """Ones for each row's tokens. The first row is always full, as a batch's longest is."""
    lengths = np.full(ROWS, length)
    if is_padded:
        lengths[1:] = random.integers(length // 2, length, ROWS - 1)
    return (np.arange(length) < lengths[:, None]).astype(np.int64)


def text(config: Any, random: Random, is_padded: bool, length: int = TOKENS) -> Batch:
    kept = mask(random, length, is_padded)
    ids = random.integers(FIRST_WORD, VOCABULARY, kept.shape)
    pad = getattr(config, "pad_token_id", None) or 0
    return {"input_ids": np.where(kept, ids, pad), "attention_mask": kept}


def targets(config: Any, random: Random, is_padded: bool) -> Batch:
    ids, kept = text(config, random, is_padded, TARGET_TOKENS).values()
    return {"labels": np.where(kept, ids, IGNORED)}


def next_tokens(config: Any, random: Random, is_padded: bool) -> Batch:
    batch = text(config, random, is_padded)
    return batch | {"labels": np.where(batch["attention_mask"], batch["input_ids"], IGNORED)}


def hidden_tokens(config: Any, random: Random, is_padded: bool) -> Batch:
    batch = text(config, random, is_padded)
    ids = batch["input_ids"]
    is_hidden = (random.random(ids.shape) < 0.25) & (batch["attention_mask"] == 1)
    return batch | {
        "input_ids": np.where(is_hidden, FIRST_WORD - 1, ids),
        "labels": np.where(is_hidden, ids, IGNORED),
    }


def translations(config: Any, random: Random, is_padded: bool) -> Batch:
    return text(config, random, is_padded) | targets(config, random, is_padded)


def noise(random: Random, *shape: int) -> np.ndarray[Any, Any]:
    return random.standard_normal((ROWS, *shape), dtype=np.float32)


def images(config: Any, random: Random, is_padded: bool) -> Batch:
    labels = random.integers(CLASSES, size=ROWS)
    return {"pixel_values": noise(random, 3, PIXELS, PIXELS), "labels": labels}


def captions(config: Any, random: Random, is_padded: bool) -> Batch:
    pixels = noise(random, 3, PIXELS, PIXELS)
    return text(config.text_config, random, is_padded) | {"pixel_values": pixels}


def waveforms(config: Any, random: Random, is_padded: bool) -> Batch:
    kept = mask(random, 16000, is_padded)
    sound = {"input_values": noise(random, 16000) * (kept == 1), "attention_mask": kept}
    return sound | targets(config, random, is_padded)


def whole_spectrograms(config: Any, random: Random, is_padded: bool) -> Batch:
    features = noise(random, config.num_mel_bins, 2 * config.max_source_positions)
    return {"input_features": features} | targets(config, random, is_padded)


def padded_spectrograms(config: Any, random: Random, is_padded: bool) -> Batch:
    features, kept = noise(random, 64, config.input_feat_per_channel), mask(random, 64, is_padded)
    return {"input_features": features, "attention_mask": kept} | targets(config, random, is_padded)


def sounds(config: Any, random: Random, is_padded: bool) -> Batch:
    values = noise(random, config.max_length, config.num_mel_bins)
    return {"input_values": values, "labels": random.integers(CLASSES, size=ROWS)}


def small_settings(kind: Any, own: dict[str, Any]) -> dict[str, Any]:
    """The settings that make a configuration of this class small. `own` take precedence."""
    defaults = kind().to_dict()
    settings: dict[str, Any] = {
        name: size for name, size in SIZES.items() if type(defaults.get(name)) is int
    }
    if defaults.get("num_key_value_heads", 0) == defaults.get("num_attention_heads"):
        settings["num_key_value_heads"] = SIZES["num_attention_heads"]
    special = [
        (name, value)
        for name, value in sorted(defaults.items())
        if name.endswith("_token_id") and isinstance(value, int) and value >= VOCABULARY
    ]
    # Tokens that share an id still do.
    ids = sorted({value for _, value in special})
    settings |= {name: 3 + ids.index(value) for name, value in special}
    for name in ("text_config", "vision_config"):
        if name in kind.sub_configs:
            settings[name] = small_settings(kind.sub_configs[name], {})
    return settings | own


@dataclasses.dataclass(frozen=True)
class Architecture:
    family: str
    model_class: str
    batch: Callable[[Any, Random, bool], Batch]
    sizes: dict[str, Any]
    dtype: torch.dtype = torch.float32
    keywords: dict[str, Any] = dataclasses.field(default_factory=dict)  # for each call
    extras: tuple[str, ...] = ()  # any of "checkpointing", "lora", "autocast" and "compile"

    def build(self) -> Any:
        kind = getattr(transformers, self.model_class)
        model = kind(kind.config_class(**small_settings(kind.config_class, self.sizes)))
        if "checkpointing" in self.extras:
            model.gradient_checkpointing_enable()
        if "lora" in self.extras:
            # Imported here, so that the other cases run without it.
            peft = importlib.import_module("peft")
            model = peft.get_peft_model(model, peft.LoraConfig(lora_dropout=0.05))
        # As from_pretrained does, this leaves buffers such as the rotary frequencies in f32.
        for parameter in model.parameters():
            parameter.data = parameter.data.to(self.dtype)
        return model.train()


def causal(name: str, **sizes: Any) -> Architecture:
    return Architecture("causal", name, next_tokens, sizes)


def masked(name: str, **sizes: Any) -> Architecture:
    return Architecture("masked", name, hidden_tokens, sizes)


def translator(name: str, **sizes: Any) -> Architecture:
    return Architecture("encoder-decoder", name, translations, sizes)


def vision(name: str, **sizes: Any) -> Architecture:
    return Architecture("vision", name, images, sizes)


def contrastive(name: str) -> Architecture:
    return Architecture("vision", name, captions, {}, keywords={"return_loss": True})


def speech(name: str, batch: Callable[[Any, Random, bool], Batch], **sizes: Any) -> Architecture:
    return Architecture("speech", name, batch, sizes)


def experts(name: str, **sizes: Any) -> Architecture:
    return Architecture("MoE, bf16", name, next_tokens, sizes, torch.bfloat16)


STAGES = {"hidden_sizes": [16, 32, 48, 64], "depths": [1, 1, 1, 1]}
WAVE_ENCODER = {"conv_dim": [32] * 7, "num_conv_pos_embeddings": 16}

ARCHITECTURES = {
    "bloom": causal("BloomForCausalLM"),
    "falcon": causal("FalconForCausalLM", num_kv_heads=4, ffn_hidden_size=128),
    "gemma": causal("GemmaForCausalLM"),
    "gemma2": causal("Gemma2ForCausalLM"),
    "gemma3": causal("Gemma3ForCausalLM"),
    "gpt2": causal("GPT2LMHeadModel"),
    "gpt_neox": causal("GPTNeoXForCausalLM"),
    "gptj": causal("GPTJForCausalLM", rotary_dim=8),
    "granite": causal("GraniteForCausalLM"),
    "llama": causal("LlamaForCausalLM"),
    "mamba": causal("MambaForCausalLM"),
    "mistral": causal("MistralForCausalLM"),
    "mpt": causal("MptForCausalLM"),
    "olmo2": causal("Olmo2ForCausalLM"),
    "opt": causal("OPTForCausalLM"),
    "phi": causal("PhiForCausalLM"),
    "phi3": causal("Phi3ForCausalLM"),
    "qwen2": causal("Qwen2ForCausalLM"),
    "qwen3": causal("Qwen3ForCausalLM"),
    "smollm3": causal("SmolLM3ForCausalLM"),
    "starcoder2": causal("Starcoder2ForCausalLM"),
    "albert": masked("AlbertForMaskedLM"),
    "bert": masked("BertForMaskedLM"),
    "deberta_v2": masked("DebertaV2ForMaskedLM"),
    "distilbert": masked("DistilBertForMaskedLM"),
    "electra": masked("ElectraForMaskedLM"),
    "esm": masked("EsmForMaskedLM", vocab_size=VOCABULARY, pad_token_id=1),
    "modernbert": masked("ModernBertForMaskedLM"),
    "mpnet": masked("MPNetForMaskedLM"),
    "roberta": masked("RobertaForMaskedLM"),
    "xlm_roberta": masked("XLMRobertaForMaskedLM"),
    "bart": translator("BartForConditionalGeneration"),
    "m2m_100": translator("M2M100ForConditionalGeneration"),
    "marian": translator("MarianMTModel"),
    "mbart": translator("MBartForConditionalGeneration"),
    "mt5": translator("MT5ForConditionalGeneration"),
    "pegasus": translator("PegasusForConditionalGeneration"),
    # The configuration leaves this id to the checkpoint, and the model can't train without it.
    "t5": translator("T5ForConditionalGeneration", decoder_start_token_id=0),
    "beit": vision("BeitForImageClassification"),
    "clip": contrastive("CLIPModel"),
    "convnext": vision("ConvNextForImageClassification", **STAGES),
    "dinov2": vision("Dinov2ForImageClassification"),
    "mobilenet_v2": vision("MobileNetV2ForImageClassification", depth_multiplier=0.25),
    "resnet": vision("ResNetForImageClassification", **STAGES),
    "segformer": vision(
        "SegformerForImageClassification", **STAGES, num_attention_heads=[1, 2, 3, 4]
    ),
    "siglip": contrastive("SiglipModel"),
    "swin": vision(
        "SwinForImageClassification", embed_dim=16, depths=[2, 2], num_heads=[2, 4], window_size=4
    ),
    "vit": vision("ViTForImageClassification"),
    "ast": speech("ASTForAudioClassification", sounds, max_length=64, num_mel_bins=32),
    "hubert": speech("HubertForCTC", waveforms, **WAVE_ENCODER),
    "moonshine": speech(
        "MoonshineForConditionalGeneration",
        waveforms,
        encoder_num_attention_heads=4,
        decoder_num_attention_heads=4,
        pad_token_id=2,
    ),
    "speech_to_text": speech(
        "Speech2TextForConditionalGeneration", padded_spectrograms, conv_channels=64
    ),
    "wav2vec2": speech("Wav2Vec2ForCTC", waveforms, **WAVE_ENCODER),
    "whisper": speech(
        "WhisperForConditionalGeneration", whole_spectrograms, max_source_positions=32
    ),
    "deepseek_v3": experts(
        "DeepseekV3ForCausalLM",
        first_k_dense_replace=1,
        n_group=2,
        topk_group=1,
        q_lora_rank=32,
        kv_lora_rank=16,
        qk_rope_head_dim=16,
        qk_nope_head_dim=16,
        v_head_dim=16,
    ),
    "gpt_oss": experts("GptOssForCausalLM"),
    "granitemoe": experts("GraniteMoeForCausalLM"),
    "mixtral": experts("MixtralForCausalLM"),
    "olmoe": experts("OlmoeForCausalLM"),
    "qwen3_moe": experts("Qwen3MoeForCausalLM"),
}

for _name in (
    "llama+compile",
    "bert+compile",
    "llama+checkpointing",
    "t5+checkpointing",
    "llama+lora",
    "roberta+lora",
    "qwen3+lora+checkpointing+autocast",
    "gpt2+autocast",
):
    _base, *_extras = _name.split("+")
    ARCHITECTURES[_name] = dataclasses.replace(ARCHITECTURES[_base], extras=tuple(_extras))
