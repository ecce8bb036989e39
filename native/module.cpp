// The Python binding: it turns dicts into Args and releases the GIL.
#include <nanobind/nanobind.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <deque>

#include "float_mode.h"
#include "isa.h"
#include "program.h"

namespace nb = nanobind;
using namespace tokenloom;

namespace {

// Converts arguments, and keeps every array among them alive and unresizable until it is destroyed.
class Borrowed {
 public:
  Borrowed() = default;
  Borrowed(const Borrowed&) = delete;
  ~Borrowed() {
    for (Py_buffer& view : views_) PyBuffer_Release(&view);
  }

  Args convert(nb::handle record, int depth = 0) {
    require(nb::isinstance<nb::dict>(record), "arguments", "expected a dict");
    require(depth < 8, "arguments", "nested too deeply");
    Args args;
    for (auto [key, value] : nb::borrow<nb::dict>(record)) {
      require(nb::isinstance<nb::str>(key), "arguments", "names must be strings");
      if (!value.is_none()) args.set(nb::cast<std::string>(key), convert_value(value, depth + 1));
    }
    return args;
  }

 private:
  Args::Value convert_value(nb::handle value, int depth) {
    if (PyLong_Check(value.ptr())) {
      const int64_t integer = PyLong_AsLongLong(value.ptr());
      if (integer == -1 && PyErr_Occurred()) throw nb::python_error();
      return integer;
    }
    if (PyFloat_Check(value.ptr())) return PyFloat_AsDouble(value.ptr());
    if (nb::isinstance<nb::str>(value)) return nb::cast<std::string>(value);
    std::vector<Args> list;
    if (nb::isinstance<nb::dict>(value)) {
      list.push_back(convert(value, depth));
    } else if (nb::isinstance<nb::list>(value)) {
      for (nb::handle item : value) list.push_back(convert(item, depth));
    } else {
      Py_buffer& view = views_.emplace_back();
      if (PyObject_GetBuffer(value.ptr(), &view, PyBUF_SIMPLE) != 0) {
        views_.pop_back();
        throw nb::python_error();
      }
      return Region{static_cast<uint8_t*>(view.buf), static_cast<size_t>(view.len), !view.readonly};
    }
    return list;
  }

  std::deque<Py_buffer> views_;
};

struct BoundProgram {
  BoundProgram(std::shared_ptr<Pool> pool, const std::string& isa) : program(std::move(pool), kernels_for(isa)) {}

  void add(const std::string& name, nb::dict args) { program.add(name, operands.convert(args)); }

  void run(nb::dict step) {
    Borrowed inputs;
    const Args args = inputs.convert(step);
    // Not a scope guard: at interpreter exit, retaking the GIL ends a daemon thread by unwinding, which a destructor
    // would turn into an abort.
    PyThreadState* state = PyEval_SaveThread();
    std::exception_ptr failure;
    try {
      program.run(args);
    } catch (...) {
      failure = std::current_exception();
    }
    PyEval_RestoreThread(state);
    if (failure) std::rethrow_exception(failure);
  }

  Borrowed operands;
  Program program;
};

}  // namespace

NB_MODULE(_native, module) {
  nb::set_leak_warnings(false);
  module.attr("PAGE_TOKENS") = kPageTokens;
  module.attr("DELTA_COLUMNS") = kDeltaColumns;
  module.attr("TILE_ROWS") = kLanes;
  module.attr("ROUNDING_TABLE") = nb::bytes(kRoundingTable, sizeof kRoundingTable);
  module.attr("MAX_SIZE") = kMaxSize;
  module.attr("MAX_THREADS") = Pool::kMaxThreads;

  module.def("instruction_sets", [] {
    nb::dict sets;
    for (const Isa& isa : instruction_sets()) sets[isa.name] = isa.supported;
    return sets;
  });
  module.def("pays", [](const std::string& isa) {
    const FloatMode mode;
    try {
      const Kernels& kernels = kernels_for(isa);
      return kernels.floats.pays() && kernels.integers.pays();
    } catch (const std::invalid_argument&) {
      return false;
    }
  });
  module.def("tile_bytes", [](nb::dict layout) { return parse_layout(Borrowed().convert(layout)).tile_bytes; });

  nb::class_<Pool>(module, "Pool").def(nb::init<int>()).def(nb::init<int, std::vector<Pool::Group>>());
  nb::class_<BoundProgram>(module, "Program")
      .def(nb::init<std::shared_ptr<Pool>, const std::string&>())
      .def("add", &BoundProgram::add)
      .def("run", &BoundProgram::run);
}
