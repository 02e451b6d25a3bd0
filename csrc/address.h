// Python passes memory as integers.
#pragma once

#include <cstdint>

namespace lf {

using Address = std::uintptr_t;

// An address that becomes whichever pointer it is passed as.
struct Pointer {
  Address address;
  template <class T>
  operator T*() const {
    return reinterpret_cast<T*>(address);
  }
};

}  // namespace lf
