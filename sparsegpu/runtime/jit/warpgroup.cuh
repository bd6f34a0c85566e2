// Hopper's own instructions: bulk copies, their barriers, and sparse products by the four warps of a warpgroup.
//
// They need the target sm_90a, and do nothing on any other. tests/emulator has a plain twin of each.
#pragma once
#include "runtime/jit/numbers.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define ON_HOPPER(...) asm volatile(__VA_ARGS__)
#else
#define ON_HOPPER(...)
#endif

__device__ inline unsigned shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// In shared memory. A phase ends when all its arrivals, and the bytes of any copy, have come.
struct Barrier {
  uint64 state;

  // The block must synchronise before it uses the barrier.
  __device__ void expect(int arrivals) {
    ON_HOPPER("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
    ON_HOPPER("fence.proxy.async.shared::cta;" ::: "memory");
  }

  __device__ void arrive() {
    ON_HOPPER("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // Counts as one arrival. Both addresses and `bytes` are multiples of 16.
  __device__ void arrive_with_copy(void* shared, const void* global, int bytes) {
    ON_HOPPER("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
              : "memory");
    ON_HOPPER("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
              ::"r"(shared_address(shared)), "l"(global), "r"(bytes), "r"(shared_address(this)) : "memory");
  }

  // For a whole warp. `phase` counts from 0, and is the present one or the last.
  __device__ void wait_for(int phase) {
    unsigned has_ended = 1;
    do {
      ON_HOPPER("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, 0, p; }"
                : "=r"(has_ended) : "r"(shared_address(this)), "r"(phase & 1) : "memory");
    } while (!has_ended);
    __syncwarp();
  }
};

__device__ inline void prefetch_bulk_to_l2(const void* global, int bytes) {
  ON_HOPPER("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(global), "r"(bytes));
}

// Products run behind the compiler's back, so this stops it from moving a use of their registers across a fence.
template <int kCount>
__device__ void pin(float (&registers)[kCount]) {
#pragma unroll
  for (int at = 0; at < kCount; ++at) ON_HOPPER("" : "+f"(registers[at])::"memory");
}

// `queue` calls `multiply_sparse`. Its sums are ready on return.
template <int kCount, class Queue>
__device__ void run_products(float (&sums)[kCount], Queue queue) {
  pin(sums);
  ON_HOPPER("wgmma.fence.sync.aligned;" ::: "memory");
  queue();
  ON_HOPPER("wgmma.commit_group.sync.aligned;" ::: "memory");
  ON_HOPPER("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  pin(sums);
}

#define SUMS_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define SUMS_8(i) SUMS_4(i), SUMS_4(i + 4)
#define SUMS_16(i) SUMS_8(i), SUMS_8(i + 8)
#define SUMS_32(i) SUMS_16(i), SUMS_16(i + 16)
#define SUMS_64(i) SUMS_32(i), SUMS_32(i + 32)
#define FIRST_8 "%0,%1,%2,%3,%4,%5,%6,%7"
#define FIRST_16 FIRST_8 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define FIRST_32 FIRST_16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define FIRST_64                                                            \
  FIRST_32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47" \
           ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define SPARSE_PRODUCT_OF(type, columns, count, inputs)                                                              \
  ON_HOPPER("wgmma.mma_async.sp.sync.aligned.m64n" #columns "k32.f32." type "." type " {" FIRST_##count "}," inputs \
            ", 1, 1, 0;"                                                                                             \
            : SUMS_##count(0)                                                                                        \
            : "r"(values.x), "r"(values.y), "r"(values.z), "r"(values.w), "l"(descriptor), "r"(positions),           \
              "n"(kSelector), "n"(int(kAdds)))
#define SPARSE_PRODUCT(columns, count, inputs)                                                \
  if constexpr (kCount == count && kSame<Element, Half>) SPARSE_PRODUCT_OF("f16", columns, count, inputs); \
  if constexpr (kCount == count && kSame<Element, BFloat16>) SPARSE_PRODUCT_OF("bf16", columns, count, inputs)

// sums = S @ dense (+ sums, with kAdds). Each warp has 16 x 32 of S, with two values in each group of four columns.
//
// Lane 4g + t has rows g and g + 8. Word h + 2u of `values` is group t + 4u of row g + 8h. Lane 4g + 2 kSelector + u
// has the positions of groups 4u to 4u + 3, two bits for a value, with row g + 8 in the upper half of its word.
// sums[4j + 2h + i] is column 8j + 2t + i of row g + 8h. `dense` is in shared memory, as [n / 8][k / 8][n % 8][k % 8].
template <class Element, int kSelector, bool kAdds, int kCount>
__device__ void multiply_sparse(float (&sums)[kCount], uint4 values, unsigned positions, const void* dense) {
  static_assert(kCount == 8 || kCount == 16 || kCount == 32 || kCount == 64, "there are 16 to 128 columns");
  constexpr uint64 kStrides = 8ull << 16 | 32ull << 32;  // of k / 8 and n / 8, in units of 16 bytes
  [[maybe_unused]] const uint64 descriptor = kStrides | (shared_address(dense) & 0x3ffff) >> 4;
  SPARSE_PRODUCT(16, 8, "{%8,%9,%10,%11}, %12, %13, %14, %15");
  SPARSE_PRODUCT(32, 16, "{%16,%17,%18,%19}, %20, %21, %22, %23");
  SPARSE_PRODUCT(64, 32, "{%32,%33,%34,%35}, %36, %37, %38, %39");
  SPARSE_PRODUCT(128, 64, "{%64,%65,%66,%67}, %68, %69, %70, %71");
}
