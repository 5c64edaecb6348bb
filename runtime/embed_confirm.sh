#!/bin/bash
# embed_confirm.sh PTXAS FILE.ptx: prints the C file that defines what confirm_code.h declares.
set -euo pipefail
ptxas=$1 source=$2
cubin=$(mktemp)
trap 'rm -f "$cubin"' EXIT

as_numbers() { od -An -v -tu1 "$1" | sed 's/[0-9][0-9]*/&,/g'; }

echo '#include "runtime/confirm_code.h"'
echo "const unsigned char confirm_ptx[] = {$(as_numbers "$source") 0};"
table=
for major in 8 9 10 11 12; do
    "$ptxas" --gpu-name "sm_${major}0" --output-file "$cubin" "$source"
    echo "_Alignas(16) static const unsigned char cubin_${major}[] = {$(as_numbers "$cubin")};"
    table+="{$major, cubin_$major}, "
done
echo "const ConfirmCubin confirm_cubins[] = {$table{0}};"
