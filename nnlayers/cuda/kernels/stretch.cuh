// What some steps of a linear recurrence make of the value that enters them.
struct Stretch {
  real gain, offset;
  bool uses;  // Otherwise they drop that value, even if it is NaN.

  __device__ real after(real value) const { return uses ? gain * value + offset : offset; }

  // The gain of many steps may overflow where the running value, being 0, never does.
  __device__ real across(real value) const { return value == 0 && gain == gain ? offset : after(value); }

  __device__ Stretch then(const Stretch& next) const {
    return {gain * next.gain, next.after(offset), uses && next.uses};
  }
};
