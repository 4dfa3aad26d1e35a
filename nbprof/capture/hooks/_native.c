/* The wrapper round every module call, in C.
 *
 * It does what `python_wrapper` in _torch/wrapper.py does, on the same objects, and leaves all that
 * is rare to the same Python functions. It includes nothing of torch's, so one build serves every
 * version of torch.
 */

#include <Python.h>
#include <stddef.h>
#include <structmember.h>

#ifdef Py_GIL_DISABLED
#error "This relies on the GIL, so free-threaded Python gets the Python wrapper."
#endif

/* The keyword arguments of `Wrapper`. */
enum {
    LOCAL, MEET_THREAD, RESOLVE, REREAD, OVERDUE, SKETCH, NEXT_SEQ_ADDRESS,
    TENSOR, HAS_TORCH_FUNCTION, JIT_TRACING, LANE_CLASS, ROW_CLASS, PARTS
};
static const char *const PART_NAMES[PARTS] = {
    "local", "meet_thread", "resolve", "reread", "overdue", "sketch", "next_seq_address",
    "tensor", "has_torch_function", "jit_tracing", "lane_class", "row_class",
};

/* The `__slots__` of `Lane`, and then those of `LiveRow`. */
enum { TOP, LOG, DUE, CALLEES, REF, CODE, GIVEN, RETURNED, LAZY, FIELDS };
static const char *const FIELD_NAMES[FIELDS] = {
    "top", "log", "due", "callees", "ref", "code", "given", "returned", "lazy",
};
#define FIELD(object, field) (*(PyObject **)((char *)(object) + self->offsets[field]))

/* Attributes that are looked up by name. */
enum { CALL_IMPL, LANE, OPAQUE, IS_NESTED, SHAPE, DTYPE, NAMES };
static const char *const NAME_TEXTS[NAMES] = {
    "_call_impl", "lane", "opaque", "is_nested", "shape", "dtype",
};
static PyObject *names[NAMES];

/* An entry of a lane's log, as `calls._RECORD` reads it. */
typedef struct {
    int64_t code;
    double start, end;
    int64_t first_seq, end_seq;
} Record;

/* That `callees` gave `row`, whose module was behind `ref`. With small modules most of a call's
 * cost is waiting for memory, and this has one place to wait for where the dict has five. */
typedef struct {
    PyObject *callees, *row, *ref;
    int64_t code;
} Shortcut;
#define SHORTCUT_BITS 13
/* A short cell would not win back the cost of their table. */
#define LOOKUPS_BEFORE_SHORTCUTS 256

typedef struct {
    PyObject_HEAD
    vectorcallfunc vectorcall;
    uint64_t (*next_seq)(void);
    Py_ssize_t offsets[FIELDS];
    PyObject *parts[PARTS];
    uint64_t lookups;
    Shortcut *shortcuts;
} Wrapper;

/* A call's arguments as vectorcall passes them, with the module first. */
typedef struct {
    PyObject *const *values;
    Py_ssize_t count;
    PyObject *keywords;
} Arguments;

static PyObject *run_module(const Arguments *call)
{
    return PyObject_VectorcallMethod(names[CALL_IMPL], call->values, call->count, call->keywords);
}

/* Takes over `value`. Returns -1 if making or testing it raised. */
static int truth_of(PyObject *value)
{
    int truth = value ? PyObject_IsTrue(value) : -1;
    Py_XDECREF(value);
    return truth;
}

static int refers_to(PyObject *ref, PyObject *module)
{
    return PyWeakref_CheckRefExact(ref) && ((PyWeakReference *)ref)->wr_object == module;
}

/* Returns `function(args, kwargs)`, with `first` in front if it is not NULL. */
static PyObject *call_with_packed(PyObject *function, PyObject *first, const Arguments *call)
{
    PyObject *args = PyTuple_New(call->count - 1), *kwargs = PyDict_New(), *result = NULL;
    int failed = !args || !kwargs;
    for (Py_ssize_t i = 1; !failed && i < call->count; i++)
        PyTuple_SET_ITEM(args, i - 1, Py_NewRef(call->values[i]));
    for (Py_ssize_t i = 0; !failed && call->keywords && i < PyTuple_GET_SIZE(call->keywords); i++)
        failed = PyDict_SetItem(
            kwargs, PyTuple_GET_ITEM(call->keywords, i), call->values[call->count + i]);
    if (!failed) {
        PyObject *all[] = {first, args, kwargs};
        result = PyObject_Vectorcall(function, all + !first, 3 - !first, NULL);
    }
    Py_XDECREF(args);
    Py_XDECREF(kwargs);
    return result;
}

/* `shapes.sketch(value)`, with the case of one plain tensor written out. */
static PyObject *sketch(Wrapper *self, PyObject *value)
{
    int unusual = (PyObject *)Py_TYPE(value) != self->parts[TENSOR];
    if (!unusual)
        unusual = truth_of(PyObject_CallOneArg(self->parts[HAS_TORCH_FUNCTION], value));
    if (!unusual)
        unusual = truth_of(PyObject_GetAttr(value, names[IS_NESTED]));
    if (!unusual)
        unusual = truth_of(PyObject_CallNoArgs(self->parts[JIT_TRACING]));
    if (unusual)
        return unusual < 0 ? NULL : PyObject_CallOneArg(self->parts[SKETCH], value);

    PyObject *shape = PyObject_GetAttr(value, names[SHAPE]);
    PyObject *dtype = shape ? PyObject_GetAttr(value, names[DTYPE]) : NULL;
    PyObject *made = dtype ? PyTuple_Pack(3, Py_None, shape, dtype) : NULL;
    Py_XDECREF(shape);
    Py_XDECREF(dtype);
    return made;
}

/* This thread's lane, or None if none can be made. */
static PyObject *find_lane(Wrapper *self)
{
    PyObject *lane = PyObject_GetAttr(self->parts[LOCAL], names[LANE]);
    if (lane || !PyErr_ExceptionMatches(PyExc_AttributeError))
        return lane;
    PyErr_Clear();
    return PyObject_CallNoArgs(self->parts[MEET_THREAD]);
}

static void clear_shortcut(Shortcut old)
{
    Py_XDECREF(old.callees);
    Py_XDECREF(old.row);
    Py_XDECREF(old.ref);
}

/* The two places that a shortcut can have, newer first. */
static Shortcut *shortcut_pair(Wrapper *self, PyObject *callees, PyObject *module)
{
    uint64_t hash = ((uintptr_t)module + (uintptr_t)callees * 3) * UINT64_C(0x9E3779B97F4A7C15);
    return self->shortcuts + 2 * (hash >> (65 - SHORTCUT_BITS));
}

static Shortcut *find_shortcut(Wrapper *self, PyObject *callees, PyObject *module)
{
    Shortcut *pair = self->shortcuts ? shortcut_pair(self, callees, module) : NULL;
    for (Shortcut *one = pair; pair && one < pair + 2; one++)
        if (one->callees == callees && refers_to(one->ref, module)
            && FIELD(one->row, REF) == one->ref)
            return one;
    return NULL;
}

static void keep_shortcut(Wrapper *self, PyObject *callees, PyObject *module, PyObject *row,
                          int64_t code)
{
    if (!self->shortcuts && !(self->shortcuts = PyMem_Calloc(1 << SHORTCUT_BITS, sizeof(Shortcut))))
        return;
    Shortcut *pair = shortcut_pair(self, callees, module), old = pair[1];
    pair[1] = pair[0];
    pair[0] = (Shortcut){Py_NewRef(callees), Py_NewRef(row), Py_NewRef(FIELD(row, REF)), code};
    clear_shortcut(old);
}

/* The call's row and its `code`, or None if the call stays part of its caller. */
static PyObject *find_row(Wrapper *self, PyObject *caller, const Arguments *call, int64_t *code)
{
    PyObject *module = call->values[0], *callees = FIELD(caller, CALLEES);
    Shortcut *shortcut = find_shortcut(self, callees, module);
    if (shortcut) {
        *code = shortcut->code;
        return Py_NewRef(shortcut->row);
    }

    PyObject *key = PyLong_FromVoidPtr(module);
    if (!key)
        return NULL;
    PyObject *row = Py_XNewRef(PyDict_GetItem(callees, key));
    Py_DECREF(key);
    if (row && refers_to(FIELD(row, REF), module)) {
        *code = PyLong_AsLongLong(FIELD(row, CODE));
        if (++self->lookups > LOOKUPS_BEFORE_SHORTCUTS)
            keep_shortcut(self, callees, module, row, *code);
        return row;
    }
    Py_XDECREF(row);

    int opaque = truth_of(PyObject_GetAttr(caller, names[OPAQUE]));
    if (opaque)
        return opaque < 0 ? NULL : Py_NewRef(Py_None);
    row = call_with_packed(self->parts[RESOLVE], module, call);
    if (row && row != Py_None)
        *code = PyLong_AsLongLong(FIELD(row, CODE));
    return row;
}

/* `clock.now`, without the way through Python. */
static double now(void)
{
#if PY_VERSION_HEX >= 0x030D0000
    PyTime_t nanoseconds;
    PyTime_PerfCounterRaw(&nanoseconds);
    return nanoseconds / 1e9;
#else
    return _PyTime_GetPerfCounter() / 1e9;
#endif
}

static int append(PyObject *log, const Record *record)
{
    Py_ssize_t size = PyByteArray_GET_SIZE(log);
    if (PyByteArray_Resize(log, size + sizeof(Record)))
        return -1;
    memcpy(PyByteArray_AS_STRING(log) + size, record, sizeof(Record));
    return 0;
}

/* Runs the module as the lane's top frame, and logs the call, also if it raises. */
static PyObject *
run_logged(Wrapper *self, PyObject *lane, PyObject *outer, PyObject *row, int64_t code,
           const Arguments *call)
{
    double began = now();
    PyObject *start = began > PyFloat_AsDouble(FIELD(lane, DUE))
                          ? PyObject_CallNoArgs(self->parts[OVERDUE])
                          : PyFloat_FromDouble(began);
    if (!start)
        return NULL;
    Record record = {.code = code, .start = PyFloat_AsDouble(start), .first_seq = self->next_seq()};
    PyObject *seq = PyLong_FromLongLong(record.first_seq);
    PyObject *frame = seq ? PyTuple_Pack(4, row, start, seq, outer) : NULL;
    Py_DECREF(start);
    Py_XDECREF(seq);
    if (!frame)
        return NULL;

    Py_SETREF(FIELD(lane, TOP), frame);
    PyObject *output = run_module(call);
    record.end = now();
    record.end_seq = self->next_seq();
    if (append(FIELD(lane, LOG), &record))
        Py_CLEAR(output);
    Py_SETREF(FIELD(lane, TOP), Py_NewRef(outer));
    return output;
}

/* Like `run_logged`, with the sketches of a row's first call. */
static PyObject *
run_first(Wrapper *self, PyObject *lane, PyObject *outer, PyObject *row, int64_t code,
          const Arguments *call)
{
    int lone = call->count == 2 && !call->keywords && !PyTuple_Check(call->values[1]);
    PyObject *given = lone ? sketch(self, call->values[1])
                           : call_with_packed(self->parts[SKETCH], NULL, call);
    if (!given)
        return NULL;
    Py_SETREF(FIELD(row, GIVEN), given);

    PyObject *output = run_logged(self, lane, outer, row, code, call);
    PyObject *returned = output ? sketch(self, output) : NULL;
    if (returned)
        Py_SETREF(FIELD(row, RETURNED), returned);
    if (!returned || (FIELD(row, LAZY) == Py_True
                      && truth_of(PyObject_CallOneArg(self->parts[REREAD], row)) < 0))
        Py_CLEAR(output);
    return output;
}

static PyObject *
wrapper_call(PyObject *wrapper, PyObject *const *values, size_t count, PyObject *keywords)
{
    Wrapper *self = (Wrapper *)wrapper;
    Arguments call = {values, PyVectorcall_NARGS(count), keywords};
    if (!call.count)
        return PyErr_Format(PyExc_TypeError, "The first argument must be a module.");
    PyObject *lane = find_lane(self);
    if (!lane)
        return NULL;
    if (lane == Py_None) {
        Py_DECREF(lane);
        return run_module(&call);
    }

    int64_t code = 0;
    PyObject *outer = Py_NewRef(FIELD(lane, TOP)), *output = NULL;
    PyObject *row = find_row(self, PyTuple_GET_ITEM(outer, 0), &call, &code);
    if (row == Py_None)
        output = run_module(&call);
    else if (row && FIELD(row, GIVEN) == Py_None)
        output = run_first(self, lane, outer, row, code, &call);
    else if (row)
        output = run_logged(self, lane, outer, row, code, &call);
    Py_XDECREF(row);
    Py_DECREF(outer);
    Py_DECREF(lane);
    return output;
}

/* It binds to a module as a function does. */
static PyObject *wrapper_bind(PyObject *self, PyObject *module, PyObject *Py_UNUSED(type))
{
    return module ? PyMethod_New(self, module) : Py_NewRef(self);
}

static int find_offset(Wrapper *self, int field)
{
    PyObject *owner = self->parts[field < CALLEES ? LANE_CLASS : ROW_CLASS];
    PyObject *slot = PyObject_GetAttrString(owner, FIELD_NAMES[field]);
    if (slot && Py_IS_TYPE(slot, &PyMemberDescr_Type))
        self->offsets[field] = ((PyMemberDescrObject *)slot)->d_member->offset;
    else if (slot)
        PyErr_Format(PyExc_TypeError, "%R has no slot %s.", owner, FIELD_NAMES[field]);
    Py_XDECREF(slot);
    return PyErr_Occurred() ? -1 : 0;
}

static int set_up(Wrapper *self, PyObject *kwargs)
{
    self->vectorcall = wrapper_call;
    for (int part = 0; part < PARTS; part++) {
        self->parts[part] = kwargs ? PyDict_GetItemString(kwargs, PART_NAMES[part]) : NULL;
        if (!Py_XNewRef(self->parts[part])) {
            PyErr_Format(PyExc_TypeError, "Wrapper() needs the argument %s.", PART_NAMES[part]);
            return -1;
        }
    }
    for (int field = 0; field < FIELDS; field++)
        if (find_offset(self, field))
            return -1;
    self->next_seq = (uint64_t (*)(void))PyLong_AsVoidPtr(self->parts[NEXT_SEQ_ADDRESS]);
    return PyErr_Occurred() ? -1 : 0;
}

static PyObject *wrapper_new(PyTypeObject *type, PyObject *Py_UNUSED(args), PyObject *kwargs)
{
    PyObject *self = type->tp_alloc(type, 0);
    if (self && set_up((Wrapper *)self, kwargs))
        Py_CLEAR(self);
    return self;
}

/* Shortcuts are left out: no row leads back to the wrapper. */
static int wrapper_traverse(PyObject *wrapper, visitproc visit, void *arg)
{
    for (int part = 0; part < PARTS; part++)
        Py_VISIT(((Wrapper *)wrapper)->parts[part]);
    return 0;
}

static void wrapper_free(PyObject *wrapper)
{
    Wrapper *self = (Wrapper *)wrapper;
    PyObject_GC_UnTrack(wrapper);
    for (int part = 0; part < PARTS; part++)
        Py_XDECREF(self->parts[part]);
    for (int i = 0; self->shortcuts && i < 1 << SHORTCUT_BITS; i++)
        clear_shortcut(self->shortcuts[i]);
    PyMem_Free(self->shortcuts);
    Py_TYPE(wrapper)->tp_free(wrapper);
}

static PyTypeObject wrapper_type = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "nbprof.capture.hooks._native.Wrapper",
    .tp_basicsize = sizeof(Wrapper),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL,
    .tp_new = wrapper_new,
    .tp_dealloc = wrapper_free,
    .tp_traverse = wrapper_traverse,
    .tp_call = PyVectorcall_Call,
    .tp_vectorcall_offset = offsetof(Wrapper, vectorcall),
    .tp_descr_get = wrapper_bind,
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_size = -1};

PyMODINIT_FUNC PyInit__native(void)
{
    for (int name = 0; name < NAMES; name++)
        if (!(names[name] = PyUnicode_InternFromString(NAME_TEXTS[name])))
            return NULL;
    PyObject *module = PyModule_Create(&definition);
    if (module && PyModule_AddType(module, &wrapper_type))
        Py_CLEAR(module);
    return module;
}
