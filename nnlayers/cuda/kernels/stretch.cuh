// What some steps of a linear recurrence make of the value that enters them.
template <typename Gain>
struct Stretch {
  Gain gain;
  real offset;
  bool uses;  // Otherwise they drop that value, even if it is NaN.

  __device__ Gain after(Gain value) const { return uses ? gain * value + offset : Gain(offset); }

  // The gain of many steps may overflow where the running value, being 0, never does.
  __device__ Gain across(Gain value) const {
    return value == 0 && gain == gain ? Gain(offset) : after(value);
  }

  __device__ Stretch then(const Stretch<real>& next) const {
    return {gain * next.gain, next.after(offset), uses && next.uses};
  }
};
