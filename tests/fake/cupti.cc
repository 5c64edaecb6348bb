// libcupti.so.13 is only a name: its functions are in the fake driver, which it depends on.
#include "tests/fake/driver.h"

FakeDriver &fake_cupti_driver() { return fake_driver(); }
