// `megaaot keygen`: makes a key pair for signing bundles.
#include <stdio.h>

#include "tools/command/cli/command.h"

static Status run(Invocation *call) {
    const char *path = call->operand_count ? call->operands[0] : "megaaot.key";
    const char *public_path = pool_format(call->pool, "%s.pub", path);
    PublicKey key;
    NEED(public_path);
    TRY(signer_create(call->pool, path, &key));
    if (!call->json) {
        printf("secret key  %s  (for `megaaot build --sign`; keep it out of the repository)\n",
               path);
        printf("public key  %s  (for MEGAAOT_TRUSTED_KEYS)\n%s\n", public_path,
               public_key_text(key.bytes).text);
        return STATUS_OK;
    }
    Json json = result_begin(call);
    json_string(&json, "secret_key_file", path);
    json_string(&json, "public_key_file", public_path);
    json_string(&json, "public_key", public_key_text(key.bytes).text);
    return result_print(call, &json);
}

const Command keygen_command = {
    .name = "keygen",
    .operands = "[FILE]",
    .summary = "Make a key pair for signing bundles",
    .details = "The secret key goes to FILE (megaaot.key) and the public one to FILE.pub.",
    .example = "megaaot keygen ci.key",
    .run = run,
};
