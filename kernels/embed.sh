#!/bin/bash
# embed.sh FILE.cu...: prints the C file that defines what embedded.h declares.
set -euo pipefail

# The text of a file with its headers in place, each once, and with its lines still numbered.
paste_headers() {
    local file=$1 number=0 line
    echo "#line 1 \"megaaot/${file##*/}\""
    while IFS= read -r line; do
        number=$((number + 1))
        if [[ $line =~ ^#include\ \"(.*)\"$ ]]; then
            if [[ $pasted != *" ${BASH_REMATCH[1]} "* ]]; then
                pasted+="${BASH_REMATCH[1]} "
                paste_headers "${file%/*}/${BASH_REMATCH[1]}"
            fi
            line="#line $((number + 1)) \"megaaot/${file##*/}\""
        fi
        printf '%s\n' "$line"
    done <"$file"
}

echo '#include "kernels/embedded.h"'
table=
for file; do
    name=$(basename "$file" .cu) pasted=' '
    echo "const char embedded_${name}[] ="
    paste_headers "$file" | od -An -v -to1 | sed 's/ /\\/g; s/.*/"&"/'
    echo ';'
    table+="{\"megaaot/$name.cu\", embedded_$name}, "
done
echo "const EmbeddedSource embedded_sources[] = {$table{0}};"
