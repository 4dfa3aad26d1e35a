/* `python_wrapper` of wrapper.py, in C: stamp, call, append.
 *
 * It works on the same objects, and leaves all else to the same two Python functions. It includes
 * nothing of torch's, so one build serves every version of torch.
 */

#include <Python.h>
#include <stddef.h>

#ifdef Py_GIL_DISABLED
#error "This relies on the GIL, so free-threaded Python gets the Python wrapper."
#endif

enum { CALL_IMPL, LOG, TOP, RECORDS, DUE, CALLEES, REF, INPUTS, CODE, NAMES };
static const char *const TEXTS[NAMES] = {
    "_call_impl", "log", "top", "records", "due", "callees", "ref", "inputs", "code",
};
static PyObject *names[NAMES];

/* `thread_log.RECORD`. */
typedef struct {
    int64_t code;
    double start, end;
    int64_t first_seq, end_seq;
} Record;

typedef struct {
    PyObject_HEAD
    vectorcallfunc vectorcall;
    PyObject *local, *before, *after, *now;
    uint64_t (*next_seq)(void);
} Wrapper;

/* A borrowed reference to an attribute that the object itself keeps. NULL passes through. */
static PyObject *get(PyObject *object, int name)
{
    PyObject *value = object ? PyObject_GetAttr(object, names[name]) : NULL;
    Py_XDECREF(value);
    return value;
}

static double read_clock(Wrapper *self)
{
    PyObject *reading = PyObject_CallNoArgs(self->now);
    double seconds = reading ? PyFloat_AsDouble(reading) : -1;
    Py_XDECREF(reading);
    return seconds;
}

/* The row, borrowed, if the call needs nothing but logging. Otherwise NULL, with no error set. */
static PyObject *routine_row(PyObject *thread, PyObject *module, double start)
{
    PyObject *top = get(thread, TOP), *key = top ? PyLong_FromVoidPtr(module) : NULL;
    PyObject *callees = key ? get(PyTuple_GET_ITEM(top, 0), CALLEES) : NULL;
    PyObject *row = callees ? PyDict_GetItem(callees, key) : NULL;
    PyObject *ref = get(row, REF), *inputs = get(ref ? row : NULL, INPUTS);
    PyObject *due = get(inputs ? thread : NULL, DUE);
    PyObject *alive = due ? PyObject_CallNoArgs(ref) : NULL;
    int routine = alive == module && inputs != Py_None && start <= PyFloat_AsDouble(due);
    Py_XDECREF(key);
    Py_XDECREF(alive);
    PyErr_Clear();
    return routine ? row : NULL;
}

/* `before(module, args, kwargs)`. */
static PyObject *ask(Wrapper *self, PyObject *const *values, Py_ssize_t count, PyObject *keywords)
{
    PyObject *args = PyTuple_New(count - 1), *kwargs = PyDict_New(), *row = NULL;
    int failed = !args || !kwargs;
    for (Py_ssize_t i = 1; !failed && i < count; i++)
        PyTuple_SET_ITEM(args, i - 1, Py_NewRef(values[i]));
    for (Py_ssize_t i = 0; !failed && keywords && i < PyTuple_GET_SIZE(keywords); i++)
        failed = PyDict_SetItem(kwargs, PyTuple_GET_ITEM(keywords, i), values[count + i]);
    if (!failed)
        row = PyObject_CallFunctionObjArgs(self->before, values[0], args, kwargs, NULL);
    Py_XDECREF(args);
    Py_XDECREF(kwargs);
    return row;
}

/* Runs the module as the thread's top call, and logs it, also if it raises. */
static PyObject *run_logged(Wrapper *self, PyObject *thread, PyObject *row, double start,
                            PyObject *const *values, Py_ssize_t count, PyObject *keywords)
{
    PyObject *code = get(thread ? row : NULL, CODE), *outer = get(code ? thread : NULL, TOP);
    if (!outer)
        return NULL;
    Record record = {PyLong_AsLongLong(code), start, .first_seq = self->next_seq()};
    PyObject *call = Py_BuildValue("OdLO", row, start, (long long)record.first_seq, outer);
    if (!call || PyObject_SetAttr(thread, names[TOP], call)) {
        Py_XDECREF(call);
        return NULL;
    }
    PyObject *output = PyObject_VectorcallMethod(names[CALL_IMPL], values, count, keywords);

    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyObject_SetAttr(thread, names[TOP], outer);
    record.end = read_clock(self);
    record.end_seq = self->next_seq();
    /* Out of memory or of stack, the record is dropped and the user's call stands. */
    PyObject *records = PyErr_Occurred() ? NULL : get(thread, RECORDS);
    Py_ssize_t size = records ? PyByteArray_GET_SIZE(records) : 0;
    if (records && !PyByteArray_Resize(records, size + sizeof(Record)))
        memcpy(PyByteArray_AS_STRING(records) + size, &record, sizeof(Record));
    Py_DECREF(call);
    PyErr_Restore(type, error, traceback);
    return output;
}

static PyObject *
wrapper_call(PyObject *wrapper, PyObject *const *values, size_t flagged_count, PyObject *keywords)
{
    Wrapper *self = (Wrapper *)wrapper;
    Py_ssize_t count = PyVectorcall_NARGS(flagged_count);
    if (!count)
        return PyErr_Format(PyExc_TypeError, "The first argument must be a module.");
    double start = read_clock(self);
    if (PyErr_Occurred())
        return NULL;
    PyObject *thread = get(self->local, LOG), *row = routine_row(thread, values[0], start);
    if (row)
        return run_logged(self, thread, row, start, values, count, keywords);

    PyObject *output = NULL;
    if ((row = ask(self, values, count, keywords)) == Py_None) {
        output = PyObject_VectorcallMethod(names[CALL_IMPL], values, count, keywords);
    } else if (row && (start = read_clock(self), !PyErr_Occurred())) {
        output = run_logged(self, get(self->local, LOG), row, start, values, count, keywords);
        PyObject *done = output ? PyObject_CallFunctionObjArgs(self->after, row, output, NULL) : NULL;
        if (!done)
            Py_CLEAR(output);
        Py_XDECREF(done);
    }
    Py_XDECREF(row);
    return output;
}

/* It binds to a module as a function does. */
static PyObject *wrapper_bind(PyObject *self, PyObject *module, PyObject *Py_UNUSED(type))
{
    return module ? PyMethod_New(self, module) : Py_NewRef(self);
}

static PyObject *wrapper_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(kwargs))
{
    PyObject *local, *before, *after, *now;
    unsigned long long address;
    if (!PyArg_ParseTuple(args, "OOOOK", &local, &before, &after, &now, &address))
        return NULL;
    Wrapper *self = (Wrapper *)type->tp_alloc(type, 0);
    if (self) {
        self->vectorcall = wrapper_call;
        self->local = Py_NewRef(local);
        self->before = Py_NewRef(before);
        self->after = Py_NewRef(after);
        self->now = Py_NewRef(now);
        self->next_seq = (uint64_t (*)(void))(uintptr_t)address;
    }
    return (PyObject *)self;
}

static int wrapper_traverse(PyObject *wrapper, visitproc visit, void *arg)
{
    Wrapper *self = (Wrapper *)wrapper;
    Py_VISIT(self->local);
    Py_VISIT(self->before);
    Py_VISIT(self->after);
    Py_VISIT(self->now);
    return 0;
}

static void wrapper_free(PyObject *wrapper)
{
    Wrapper *self = (Wrapper *)wrapper;
    PyObject_GC_UnTrack(wrapper);
    Py_DECREF(self->local);
    Py_DECREF(self->before);
    Py_DECREF(self->after);
    Py_DECREF(self->now);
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
        if (!(names[name] = PyUnicode_InternFromString(TEXTS[name])))
            return NULL;
    PyObject *module = PyModule_Create(&definition);
    if (module && PyModule_AddType(module, &wrapper_type))
        Py_CLEAR(module);
    return module;
}
