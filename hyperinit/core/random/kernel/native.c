/* The Python face of the CPU kernel. Its only caller, __init__.py, checks dtypes and shapes. */

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <fenv.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "portable.h"
#include "tiles.h"
#ifdef __x86_64__
#include <cpuid.h>
#include <immintrin.h>

#include "avx2.h"
#include "avx512.h"
#endif

/* Those that this processor runs, the fastest first. */
static const Variant *variants[3];
static int variant_count;

static void find_variants(void) {
    variant_count = 0;
#ifdef __x86_64__
    unsigned a, b, c, d;
    if (__builtin_cpu_supports("avx2") && __get_cpuid(1, &a, &b, &c, &d) && c & bit_F16C) {
        if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
            __builtin_cpu_supports("avx512vl"))
            variants[variant_count++] = &WITH_AVX512;
        variants[variant_count++] = &WITH_AVX2;
    }
#endif
    variants[variant_count++] = &PORTABLE;
}

/* Runs without the GIL, and in the default floating-point mode: frameworks can leave a thread
 * flushing subnormals to zero. */
#define COMPUTE(statement)     \
    Py_BEGIN_ALLOW_THREADS     \
    fenv_t saved;              \
    fegetenv(&saved);          \
    fesetenv(FE_DFL_ENV);      \
    statement;                 \
    fesetenv(&saved);          \
    Py_END_ALLOW_THREADS

/* What NumPy's `__array_struct__` holds. Unlike a buffer, it exists for bfloat16 too. */
typedef struct {
    int two, dims;
    char kind;
    int itemsize, flags;
    intptr_t *shape, *strides;
    char *data;
} ArrayStruct;
enum { WRITEABLE = 0x400 };

/* An array as a walk that writes it. The call's arguments keep its memory alive. */
typedef struct {
    Walk walk;
    size_t size, bytes;
    int flags;
} Array;

static int as_array(PyObject *object, void *result) {
    PyObject *capsule = PyObject_GetAttrString(object, "__array_struct__");
    const ArrayStruct *raw = capsule ? PyCapsule_GetPointer(capsule, NULL) : NULL;
    int ok = raw && raw->dims <= MAX_DIMS;
    if (ok) {
        Array *array = result;
        array->walk.dims = raw->dims;
        array->walk.to = raw->data;
        array->size = 1;
        for (int i = 0; i < raw->dims; i++) {
            array->walk.axes[i] = (Axis){raw->shape[i], raw->strides[i], 0};
            array->size *= raw->shape[i];
        }
        array->bytes = array->size * raw->itemsize;
        array->flags = raw->flags;
    }
    Py_XDECREF(capsule);
    return ok;
}

static int as_output(PyObject *object, void *result) {
    if (!as_array(object, result)) return 0;
    if (((Array *)result)->flags & WRITEABLE) return 1;
    PyErr_SetString(PyExc_ValueError, "assignment destination is read-only");
    return 0;
}

static int as_table(PyObject *object, void *result) {
    Array array;
    if (object != Py_None && !as_array(object, &array)) return 0;
    *(Table *)result = object == Py_None ? NULL : (Table)array.walk.to;
    return 1;
}

static int as_variant(PyObject *object, void *result) {
    for (int i = 0; PyUnicode_Check(object) && i < variant_count; i++)
        if (!PyUnicode_CompareWithASCIIString(object, variants[i]->name)) {
            *(const Variant **)result = variants[i];
            return 1;
        }
    PyErr_Format(PyExc_ValueError, "this processor has no kernel variant %R", object);
    return 0;
}

static PyObject *py_draw(PyObject *module, PyObject *args) {
    Draw draw;
    Transform *t = &draw.transform;
    Array out;
    int format;
    unsigned long long offset;
    PyObject *strides;
    if (!PyArg_ParseTuple(args, "O&(ffffO&O&)(IIII)O&iKO!", as_variant, &draw.variant, &t->scale,
                          &t->shift, &t->low, &t->high, as_table, &t->upper, as_table, &t->lower,
                          &draw.key[0], &draw.key[1], &draw.key[2], &draw.key[3], as_output, &out,
                          &format, &offset, &PyTuple_Type, &strides))
        return NULL;
    draw.format = format;
    out.walk.from = offset;
    for (int i = 0; i < out.walk.dims; i++) {
        PyObject *stride = PyTuple_GetItem(strides, i);
        if (stride) out.walk.axes[i].from = PyLong_AsUnsignedLongLongMask(stride);
        if (PyErr_Occurred()) return NULL;
    }
    if (out.size) {
        COMPUTE(draw_all(&draw, out.walk))
    }
    return Py_NewRef(Py_None);
}

static PyObject *py_erfinv(PyObject *module, PyObject *args) {
    const Variant *variant;
    Table table;
    Array in, out;
    if (!PyArg_ParseTuple(args, "O&O&O&O&", as_variant, &variant, as_table, &table, as_array, &in,
                          as_output, &out))
        return NULL;
    COMPUTE(variant->erfinv((float *)in.walk.to, in.size, table, (float *)out.walk.to))
    return Py_NewRef(Py_None);
}

static PyObject *py_convert(PyObject *module, PyObject *args) {
    const Variant *variant;
    Array in, out;
    int from, to, done = 1;
    if (!PyArg_ParseTuple(args, "O&O&iO&i", as_variant, &variant, as_array, &in, &from, as_output,
                          &out, &to))
        return NULL;
    out.walk.from = (uintptr_t)in.walk.to;
    for (int i = 0; i < out.walk.dims; i++) out.walk.axes[i].from = in.walk.axes[i].to;
    if (out.size) {
        COMPUTE(done = convert_all(variant, from, to, out.walk))
    }
    return PyBool_FromLong(done);
}

static PyObject *py_advise_huge_pages(PyObject *module, PyObject *object) {
    Array array;
    if (!as_array(object, &array)) return NULL;
#ifdef MADV_HUGEPAGE
    /* Rounding outwards lets the system merge neighbouring allocations, so that a huge page can
     * span the border. A refusal costs only speed. */
    uintptr_t start = (uintptr_t)array.walk.to, page = sysconf(_SC_PAGESIZE);
    Py_BEGIN_ALLOW_THREADS
    madvise((void *)(start - start % page), array.bytes + start % page, MADV_HUGEPAGE);
    Py_END_ALLOW_THREADS
#endif
    return Py_NewRef(Py_None);
}

static PyObject *py_variants(PyObject *module, PyObject *unused) {
    PyObject *names = PyTuple_New(variant_count);
    for (int i = 0; names && i < variant_count; i++) {
        PyObject *name = PyUnicode_FromString(variants[i]->name);
        if (!name || PyTuple_SetItem(names, i, name)) Py_CLEAR(names);
    }
    return names;
}

static PyMethodDef methods[] = {
    {"draw", py_draw, METH_VARARGS, NULL},
    {"erfinv", py_erfinv, METH_VARARGS, NULL},
    {"convert", py_convert, METH_VARARGS, NULL},
    {"advise_huge_pages", py_advise_huge_pages, METH_O, NULL},
    {"variants", py_variants, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "native", .m_methods = methods};

PyMODINIT_FUNC PyInit_native(void) {
    find_variants();
    return PyModuleDef_Init(&definition);
}
