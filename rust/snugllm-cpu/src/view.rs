//! A window onto activations that several threads write at once.

/// `[rows, width]` floats whose rows lie `stride` apart.
///
/// Whoever makes one keeps its memory alive while it is used, and apart from what the same op
/// reads. Kernels give each element to one thread.
#[derive(Clone, Copy, Debug)]
pub(crate) struct View {
    start: *mut f32,
    pub rows: usize,
    pub width: usize,
    pub stride: usize,
}

// SAFETY: a view is an address and a shape; the rules above govern every access through it.
unsafe impl Send for View {}
// SAFETY: as above.
unsafe impl Sync for View {}

impl View {
    /// # Safety
    /// The shape must fit the memory at `start`, under the rules on [`View`].
    pub unsafe fn new(start: *mut f32, rows: usize, width: usize, stride: usize) -> Self {
        Self { start, rows, width, stride }
    }

    #[inline(always)]
    pub fn row(&self, row: usize) -> &[f32] {
        assert!(row < self.rows);
        // SAFETY: the row is in range, and no op writes what it only reads.
        unsafe { std::slice::from_raw_parts(self.start.add(row * self.stride), self.width) }
    }

    /// Up to `width` columns of a row, from `first`.
    ///
    /// # Safety
    /// Nothing else may use these elements while the slice lives.
    #[inline(always)]
    #[allow(clippy::mut_from_ref)]
    pub unsafe fn part_mut(&self, row: usize, first: usize, width: usize) -> &mut [f32] {
        assert!(row < self.rows && first <= self.width);
        // SAFETY: the part is in range, and the caller has it to itself.
        unsafe {
            std::slice::from_raw_parts_mut(
                self.start.add(row * self.stride + first),
                width.min(self.width - first),
            )
        }
    }

    /// # Safety
    /// As for `part_mut`.
    #[inline(always)]
    #[allow(clippy::mut_from_ref)]
    pub unsafe fn row_mut(&self, row: usize) -> &mut [f32] {
        // SAFETY: passed on to the caller.
        unsafe { self.part_mut(row, 0, self.width) }
    }

    pub fn as_ptr(&self) -> *const f32 {
        self.start
    }

    pub fn slice_rows(self, first: usize, rows: usize) -> Self {
        assert!(first + rows <= self.rows);
        Self { start: self.start.wrapping_add(first * self.stride), rows, ..self }
    }

    pub fn slice_columns(self, first: usize, width: usize) -> Self {
        assert!(first + width <= self.width);
        Self { start: self.start.wrapping_add(first), width, ..self }
    }
}

/// Untyped working memory, aligned to a cache line, under the same rules as a [`View`].
#[derive(Clone, Copy, Debug)]
pub(crate) struct Scratch {
    start: *mut u8,
    pub len: usize,
}

// SAFETY: as for `View`.
unsafe impl Send for Scratch {}
// SAFETY: as for `View`.
unsafe impl Sync for Scratch {}

impl Scratch {
    /// # Safety
    /// `len` bytes at `start` must stay valid, and otherwise unused, while this is used.
    pub unsafe fn new(start: *mut u8, len: usize) -> Self {
        Self { start, len }
    }

    pub fn as_ptr(&self) -> *mut u8 {
        self.start
    }

    /// Splits off the first `len` bytes.
    pub fn take(&mut self, len: usize) -> Self {
        assert!(len <= self.len, "scratch space is too small");
        let step = len.next_multiple_of(64).min(self.len);
        let front = Self { start: self.start, len };
        *self = Self { start: self.start.wrapping_add(step), len: self.len - step };
        front
    }

    /// Piece number `index`, when cut into pieces of `len` bytes.
    pub fn piece(&self, index: usize, len: usize) -> Self {
        assert!((index + 1) * len <= self.len, "scratch space is too small");
        Self { start: self.start.wrapping_add(index * len), len }
    }

    /// # Safety
    /// Nothing else may use these bytes while the slice lives.
    #[allow(clippy::mut_from_ref)]
    pub unsafe fn floats(&self) -> &mut [f32] {
        // SAFETY: pieces are cut at whole floats, any bits are a float, and the caller is alone.
        unsafe { std::slice::from_raw_parts_mut(self.start.cast(), self.len / 4) }
    }
}
