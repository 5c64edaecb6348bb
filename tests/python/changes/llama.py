"""Changes around a tiny Llama from transformers."""

import textwrap

from changes.kind import COMPILED, OWN, Kind

_MODEL = """
import transformers
from transformers.models.llama import modeling_llama

def llama(**more):
    sizes = dict(hidden_size=16, intermediate_size=16, num_attention_heads=2, vocab_size=32)
    config = transformers.LlamaConfig(num_hidden_layers=1, **sizes, **more)
    return transformers.LlamaForCausalLM(config)

def forward(ids):
    return model(input_ids=ids, labels=ids).loss

batches = [(one.abs() * 10).long().clamp(max=31) for one in batches]
"""
_USE = "model, optimizer = with_optimizer(llama())\n"
_BOTH = (*OWN, COMPILED[0])


def _kind(name, setup, ways=OWN, **more):
    imports = ("transformers.models.llama.modeling_llama",)
    return Kind(name, setup=_MODEL + textwrap.dedent(setup), ways=ways, imports=imports, **more)


HARMFUL = [
    _kind(
        "llama_rotary_function",
        _USE + "$v",
        _BOTH,
        a="",
        b="modeling_llama.apply_rotary_pos_emb = lambda q, k, cos, sin: (q, k)",
        change="$v",
        names="apply_rotary_pos_emb",
    ),
    _kind(
        "llama_registered_attention",
        """
        transformers.AttentionInterface.register("team", subject.attend)
        model, optimizer = with_optimizer(llama(attn_implementation="team"))
        """,
        code="""
        def attend(module, query, key, value, mask, **settings):
            scores = (query @ key.mT * $v).softmax(-1)
            return (scores @ value).transpose(1, 2), None
        """,
        change="""
        def other(module, query, key, value, mask, **settings):
            return (query + key + value).transpose(1, 2), None
        transformers.AttentionInterface.register("team", other)
        """,
        names="attend|team",
    ),
    _kind(
        "llama_setting",
        "model, optimizer = with_optimizer(llama(rms_norm_eps=$v))",
        a="1e-6",
        b="1e-2",
        change="model.model.norm.variance_epsilon = $v",
        names="eps",
    ),
]

HARMLESS = [
    _kind("llama_in_a_new_process", _USE, _BOTH),
    _kind(
        "llama_from_another_directory",
        _USE + "model.config._name_or_path = model.name_or_path = '$v'",
        a="/first/weights",
        b="/second/weights",
        change="model.config._name_or_path = '$v'",
    ),
    _kind(
        "llama_that_was_saved",
        _USE + "$v",
        _BOTH,
        a="",
        b="model.save_pretrained('saved')",
        change="$v",
    ),
]
