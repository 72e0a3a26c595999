// Python passes tensors as the addresses of their data.
#pragma once
#include <cstdint>

namespace radioformer {

using Address = uintptr_t;

template <class T>
T* to_pointer(Address address) {
  return reinterpret_cast<T*>(address);
}

}  // namespace radioformer
