// The built library. The command holds it, so that there is nothing more to install.
#pragma once

#include <stddef.h>
#include <stdint.h>

extern const uint8_t guard_image[];
extern const size_t guard_image_bytes;
