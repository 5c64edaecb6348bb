// The doctor's check of PyTorch, which the adapter makes in the user's Python.
#pragma once

#include "tools/command/doctor/finding.h"

Status check_pytorch(const Check *check, Finding *finding);
