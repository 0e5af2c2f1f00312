// The tensor-core instructions and asynchronous copies, for the tests' kernels.

unsigned shared(const void* pointer) { return __cvta_generic_to_shared(pointer); }

void copy(void* to, const void* from, int bytes = 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared(to)), "l"(from), "r"(bytes) : "memory");
}

void commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int spared> void wait() { asm volatile("cp.async.wait_group %0;" ::"n"(spared) : "memory"); }
void wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }

unsigned tile(const void* row) {
    unsigned pair;
    asm volatile("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%0}, [%1];" : "=r"(pair) : "r"(shared(row)) : "memory");
    return pair;
}

float4 product(unsigned upper, unsigned lower, unsigned right, float start) {
    float4 d;
    asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%7, %7, %7, %7};"
                 : "=f"(d.x), "=f"(d.y), "=f"(d.z), "=f"(d.w)
                 : "r"(upper), "r"(lower), "r"(right), "f"(start));
    return d;
}
