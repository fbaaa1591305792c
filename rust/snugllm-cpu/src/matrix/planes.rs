//! Where the bits of codes shorter than a byte lie.
//!
//! Each 32 inputs are eight quads: four neighbours, a byte each in a lane. Their low 4 or 2 bits
//! fill a plane of as many 64-byte lines, with the first quad in the lowest bits of the first
//! line. Any bits above those follow in a second such plane.

/// Some bits of every code.
#[derive(Clone, Copy)]
pub(crate) struct Plane {
    pub bits: usize,
    /// The bits below it in a code, and so the lines before it.
    pub below: usize,
}

impl Plane {
    /// The low plane and the high one, which may have no bits.
    #[inline(always)]
    pub const fn of(code_bits: usize) -> [Self; 2] {
        let low = if code_bits < 4 { 2 } else { 4 };
        [Self { bits: low, below: 0 }, Self { bits: code_bits - low, below: low }]
    }

    /// A quad's line, and its lowest bit within each byte of that.
    #[inline(always)]
    pub const fn place(self, quad: usize) -> (usize, usize) {
        (self.below + quad * self.bits / 8, quad * self.bits % 8)
    }

    /// Its bits of each of a quad's four bytes, once they are shifted to the bottom.
    #[inline(always)]
    pub const fn mask(self) -> u32 {
        0x0101_0101 * ((1 << self.bits) - 1)
    }
}
