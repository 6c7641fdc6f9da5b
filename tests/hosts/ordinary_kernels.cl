// Arithmetic as any program has it, with no builtin or assembly of one chip. The compiler picks the
// instructions. No header or device library is at hand, so the work item's number is read directly.
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
#pragma OPENCL EXTENSION cl_khr_fp64 : enable

#define ITEM __builtin_amdgcn_workitem_id_x()

typedef float floats __attribute__((ext_vector_type(4)));
typedef half halves __attribute__((ext_vector_type(2)));
typedef char chars __attribute__((ext_vector_type(4)));

kernel void axpy(global float *y, global const float *x, float a) {
    y[ITEM] += (a * 3.5f + 1.25f) * x[ITEM];
}

kernel void vector_axpy(global floats *y, global const floats *x, float a) { y[ITEM] += a * x[ITEM]; }

kernel void double_axpy(global double *y, global const double *x, double a) { y[ITEM] += a * x[ITEM]; }

kernel void half_axpy(global halves *y, global const halves *x, half a) { y[ITEM] += a * x[ITEM]; }

kernel void mixed_precision(global float *y, global const half *a, global const half *b) {
    y[ITEM] += (float)a[ITEM] * (float)b[ITEM];
}

kernel void quantized_dot(global int *y, global const chars *a, global const chars *b) {
    chars p = a[ITEM], q = b[ITEM];
    y[ITEM] += p.x * q.x + p.y * q.y + p.z * q.z + p.w * q.w;
}

kernel void hash_round(global unsigned *h, global const unsigned *b, global const unsigned *c) {
    unsigned x = h[ITEM], y = b[ITEM], z = c[ITEM];
    h[ITEM] = ((x & y) ^ (x & z) ^ (y & z)) + ((x >> 7 | x << 25) ^ y ^ ~z);
}

kernel void row_sums(global float *sums, global const float *matrix, unsigned long width) {
    float sum = 0;
    for (unsigned long column = 0; column < width; column++) {
        sum += matrix[ITEM * width + column];
    }
    sums[ITEM] = sum;
}
