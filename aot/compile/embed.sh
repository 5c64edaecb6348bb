#!/bin/bash
# embed.sh TABLE FILE...: prints a C file that defines TABLE, as embedded_file.h describes it.
set -euo pipefail
echo '#include "aot/compile/embedded_file.h"'
echo "const EmbeddedFile $1[] = {"
for file in "${@:2}"; do
    name=${file##*/}
    echo "{\"${name%.*}\", \"\""
    od -An -v -to1 "$file" | sed 's/ /\\/g; s/.*/"&"/'
    echo '},'
done
echo '{0}};'
