#pragma once

#include "tests/fake/allocations.h"
#include "tests/fake/driver.h"
#include "tests/fake/nccl.h"
#include "tests/ranks/fixture.h"

// Each rank ends by checking that nothing was leaked, misused or paired with the wrong thing.
template <class Base> class WithFakes : public Base {
protected:
    WithFakes() {
        this->at_the_end = [this] { expect_nothing_left(0); };
    }

    void expect_nothing_left(size_t driver_objects) const {
        EXPECT_EQ(fake.live_objects(), driver_objects);
        EXPECT_EQ(fake.misuses, 0);
        EXPECT_EQ(nccl.live, 0);
        EXPECT_EQ(nccl.mismatches, 0);
        EXPECT_EQ(nccl.overlaps, 0);
    }

    FakeDriver &fake = fake_driver();
    FakeNccl &nccl = fake_nccl();
};

using FakeRanksTest = WithFakes<RanksTest>;
