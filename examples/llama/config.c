#include "examples/llama/config.h"

#include <math.h>

#include "examples/llama/json.h"
#include "examples/trainer/support.h"

// How Llama 3 stretches its rotary embedding, which the manifest leaves at the kernel's defaults.
enum { FIRST_CONTEXT = 8192, LOW_FACTOR = 1, HIGH_FACTOR = 4 };

// Each value's name in the manifest and in config.json.
static const struct {
    const char *ours, *theirs;
} names[VALUE_COUNT] = {
    [DEPTH] = {"depth", "num_hidden_layers"},
    [HEADS] = {"heads", "num_attention_heads"},
    [KEY_HEADS] = {"key_heads", "num_key_value_heads"},
    [HEAD_SIZE] = {"head_size", "head_dim"},
    [HIDDEN] = {"hidden", "intermediate_size"},
    [VOCABULARY] = {"vocabulary", "vocab_size"},
    [ROPE_BASE] = {"rope_base", "rope_theta"},
    [ROPE_STRETCH] = {"rope_stretch", NULL},
    [EPSILON] = {"epsilon", "rms_norm_eps"},
    [PAD_TOKEN] = {"pad_token", NULL},
};

static double number_of(Json *json, JsonValue object, const char *name, double otherwise) {
    return json_number(json_member(json, object, name), otherwise);
}

static bool has_text(Json *json, JsonValue object, const char *name, const char *text) {
    return strcmp(json_text(json_member(json, object, name), ""), text) == 0;
}

static double locked_value(Json *json, JsonValue bundle, const char *name) {
    const double dim = number_of(json, json_member(json, bundle, "dims"), name, NAN);
    const double value = number_of(json, json_member(json, bundle, "config"), name, dim);
    if (isnan(value)) fail("the lock file has no '%s'; build it from llama.yaml", name);
    return value;
}

Config config_of_job(const Job *job) {
    Json json;
    Config config;
    JsonValue bundles = json_member(&json, json_read(&json, job->lock), "bundles"), bundle;
    for (size_t i = 0; (bundle = json_item(&json, bundles, i)); i++)
        if (has_text(&json, bundle, "key", megaaot_bundle_key(job->bundle))) break;
    for (size_t i = 0; i < VALUE_COUNT; i++)
        config.values[i] = locked_value(&json, bundle, names[i].ours);
    config.sequence = locked_value(&json, bundle, "sequence");
    yaml_document_delete(&json);
    return config;
}

static double stretch_of(Json *json, JsonValue rope, const char *path) {
    const char *type = json_text(json_member(json, rope, "rope_type"),
                                 json_text(json_member(json, rope, "type"), "default"));
    if (strcmp(type, "default") == 0) return 1;
    if (strcmp(type, "llama3") != 0 || number_of(json, rope, "low_freq_factor", 0) != LOW_FACTOR ||
        number_of(json, rope, "high_freq_factor", 0) != HIGH_FACTOR ||
        number_of(json, rope, "original_max_position_embeddings", 0) != FIRST_CONTEXT)
        fail("%s scales its rotary embedding by '%s', and llama.yaml has only Llama 3.1's way",
             path, type);
    return number_of(json, rope, "factor", NAN);
}

// PyTorch counts a negative one from the vocabulary's end.
static double pad_token_of(Json *json, JsonValue root, double vocabulary, const char *path) {
    JsonValue given = json_member(json, root, "pad_token_id");
    const double id = json_number(given, 0);
    if (!(id >= -vocabulary && id < vocabulary) || id != floor(id))
        fail("%s has a pad_token_id that isn't in its vocabulary", path);
    return !given ? -1 : id < 0 ? id + vocabulary : id;
}

// What is left out has transformers' default. Releases before 5 have the base outside
// `rope_scaling`.
Config config_read(const char *path) {
    Json json;
    Config config = {0};
    JsonValue root = json_read(&json, path), rope = json_member(&json, root, "rope_scaling");
    if (!rope) rope = json_member(&json, root, "rope_parameters");
    if (!has_text(&json, root, "model_type", "llama") ||
        !has_text(&json, root, "tie_word_embeddings", "true") ||
        strcmp(json_text(json_member(&json, root, "hidden_act"), "silu"), "silu") != 0)
        fail("%s is not of a Llama with tied embeddings and SwiGLU, as llama.yaml is", path);
    if (has_text(&json, root, "is_causal", "false") ||
        number_of(&json, root, "attention_dropout", 0) != 0)
        fail("%s has attention with dropout or that isn't causal, and llama.yaml has neither",
             path);
    const double heads = number_of(&json, root, names[HEADS].theirs, NAN),
                 width = number_of(&json, root, "hidden_size", NAN);
    const double defaults[VALUE_COUNT] = {
        [KEY_HEADS] = heads, [HEAD_SIZE] = width / heads, [ROPE_BASE] = 1e4, [EPSILON] = 1e-6};
    double *values = config.values;
    for (size_t i = 0; i < PAD_TOKEN; i++) {
        values[i] = names[i].theirs ? number_of(&json, root, names[i].theirs, defaults[i])
                                    : stretch_of(&json, rope, path);
        if (!(values[i] > 0)) fail("%s doesn't give the model's %s", path, names[i].ours);
    }
    values[PAD_TOKEN] = pad_token_of(&json, root, values[VOCABULARY], path);
    values[ROPE_BASE] = number_of(&json, rope, names[ROPE_BASE].theirs, values[ROPE_BASE]);
    if (heads * values[HEAD_SIZE] != width)
        fail("%s has heads that don't add up to hidden_size, as llama.yaml's do", path);
    yaml_document_delete(&json);
    return config;
}

// In the form of releases before 5, which later ones read too.
void config_write(const Config *config, FILE *file) {
    const double *values = config->values, stretch = values[ROPE_STRETCH];
    fputs("{\n  \"architectures\": [\"LlamaForCausalLM\"],\n  \"model_type\": \"llama\",\n"
          "  \"torch_dtype\": \"bfloat16\",\n  \"tie_word_embeddings\": true,\n",
          file);
    for (size_t i = 0; i < VALUE_COUNT; i++)
        if (names[i].theirs)
            fprintf(file, i < ROPE_BASE ? "  \"%s\": %.0f,\n" : "  \"%s\": %.14e,\n",
                    names[i].theirs, values[i]);
    if (values[PAD_TOKEN] >= 0) fprintf(file, "  \"pad_token_id\": %.0f,\n", values[PAD_TOKEN]);
    if (stretch != 1)
        fprintf(file,
                "  \"rope_scaling\": {\"rope_type\": \"llama3\", \"factor\": %.1f, "
                "\"low_freq_factor\": %d.0, \"high_freq_factor\": %d.0, "
                "\"original_max_position_embeddings\": %d},\n",
                stretch, LOW_FACTOR, HIGH_FACTOR, FIRST_CONTEXT);
    fprintf(file, "  \"max_position_embeddings\": %.0f,\n  \"hidden_size\": %.0f\n}\n",
            fmax(config->sequence, stretch == 1 ? 0 : stretch * FIRST_CONTEXT),
            values[HEADS] * values[HEAD_SIZE]);
}

void config_describe(const Config *config, char line[LINE_BYTES]) {
    int length = 0;
    for (size_t i = 0; i < VALUE_COUNT; i++)
        length += snprintf(line + length, (size_t)(LINE_BYTES - length), "%s--set %s=%.15g",
                           i ? " " : "", names[i].ours, config->values[i]);
}
