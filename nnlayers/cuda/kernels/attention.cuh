// What attention's kernels and its generated `Formulas` both see.
// A block owns ROWS queries and sweeps over the keys, COLUMNS at a time. If BY_KEYS, it owns keys
// and sweeps over the queries. Each of its four warps has 16 of the rows.

constexpr float LOG2_E = 1.4426950408889634f;
#define UNROLL _Pragma("unroll")
#define FOR(i, n) UNROLL for (int i = 0; i < (n); ++i)

// The first of the AXES is the block's part of the work on its rows. The others are the heads'.
struct Head { int at[AXES]; };

struct Place {
  int query, key;
  bool drawn;  // Under DROPS, whether dropout drops this weight.
};

struct Array {
  char* data;
  long long strides[AXES], line, column;

  template <typename Element>
  __device__ Element* of(const Head& head) const {
    long long offset = 0;
    FOR(axis, AXES) offset += head.at[axis] * strides[axis];
    return reinterpret_cast<Element*>(data) + offset;
  }
};

struct Problem {
  long long sizes[AXES], queries, keys;
  Array arrays[ARRAYS];
  unsigned long long numbers[NUMBERS];

  __device__ int rows() const { return BY_KEYS ? keys : queries; }
  __device__ int columns() const { return BY_KEYS ? queries : keys; }

  // Where an operand is read. Only a tile that is not clear has columns past the end.
  template <bool IS_CLEAR>
  __device__ Place inside(Place at) const {
    int& column = BY_KEYS ? at.query : at.key;
    if constexpr (!IS_CLEAR) column = min(column, columns() - 1);
    return at;
  }
};

__device__ inline Place place_of(int row, int column, bool drawn = false) {
  return {BY_KEYS ? column : row, BY_KEYS ? row : column, drawn};
}

// Tells the compiler that a warp's threads agree.
template <typename Value> __device__ inline Value uniform(Value x) { return __shfl_sync(~0u, x, 0); }

template <typename Element>
__device__ inline Element read_only(const Element* at) {
  using Word = typename Bits<sizeof(Element)>::type;
  const Word word = __ldg(reinterpret_cast<const Word*>(at));
  Element element;
  memcpy(&element, &word, sizeof element);
  return element;
}

// Whether some place in a tile may be visible, and whether one may be masked.
struct Sight { bool visible, masked; };

// Gives a lambda a constant.
template <bool VALUE> struct Flag { static constexpr bool value = VALUE; };
