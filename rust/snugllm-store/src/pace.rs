//! Keeps time for the disk and the ops, to tell how long the disk is about to idle.

use std::time::{Duration, Instant};

/// What remains of a timing's weight after the next.
const FADING: f32 = 0.9;

pub(crate) struct Pace {
    /// Fading sums of the disk's work.
    timed_seconds: f32,
    timed_bytes: f32,
    /// The disk has been at work since then, and has ended so many bytes.
    busy_since: Instant,
    ended_bytes: usize,
    pending_bytes: usize,
    /// When the op in hand began, or else when the last one ended.
    mark: Instant,
    waited: Duration,
    /// The last op's time for each piece, without its waits, and the last time between two ops.
    /// Both follow the step's rows, so older ones say little.
    piece_seconds: f32,
    lull_seconds: f32,
}

impl Pace {
    pub fn new(now: Instant) -> Self {
        Self {
            timed_seconds: 0.0,
            timed_bytes: 0.0,
            busy_since: now,
            ended_bytes: 0,
            pending_bytes: 0,
            mark: now,
            waited: Duration::ZERO,
            piece_seconds: 0.0,
            lull_seconds: 0.0,
        }
    }

    /// An op that no guess foretold starts a step, and may follow a pause of any length.
    pub fn begin_op(&mut self, now: Instant, is_foretold: bool) {
        if is_foretold {
            self.lull_seconds = (now - self.mark).as_secs_f32();
        }
        (self.mark, self.waited) = (now, Duration::ZERO);
    }

    pub fn end_op(&mut self, now: Instant, num_pieces: usize) {
        let worked = (now - self.mark).saturating_sub(self.waited);
        (self.mark, self.piece_seconds) = (now, worked.as_secs_f32() / num_pieces.max(1) as f32);
    }

    pub fn begin_read(&mut self, now: Instant, num_bytes: usize) {
        if self.pending_bytes == 0 {
            (self.busy_since, self.ended_bytes) = (now, 0);
        }
        self.pending_bytes += num_bytes;
    }

    pub fn end_read(&mut self, num_bytes: usize) {
        self.pending_bytes -= num_bytes;
        self.ended_bytes += num_bytes;
    }

    /// Only a read that was waited for is known to have ended just now.
    pub fn end_wait(&mut self, since: Instant, now: Instant) {
        self.waited += now - since;
        self.timed_seconds = self.timed_seconds * FADING + (now - self.busy_since).as_secs_f32();
        self.timed_bytes = self.timed_bytes * FADING + self.ended_bytes as f32;
        (self.busy_since, self.ended_bytes) = (now, 0);
    }

    /// Nothing, until the disk has kept an op waiting.
    pub fn read_seconds(&self, num_bytes: usize) -> f32 {
        self.timed_seconds * num_bytes as f32 / self.timed_bytes.max(1.0)
    }

    /// From the end of the reads in flight to the start of the next op, if the one in hand has
    /// `num_left` pieces to compute on. It is negative if they will outlast that.
    pub fn idle_seconds(&self, now: Instant, num_left: usize) -> f32 {
        let begun = self.read_seconds(self.ended_bytes + self.pending_bytes);
        let backlog = begun - (now - self.busy_since).as_secs_f32();
        let backlog = backlog.clamp(0.0, self.read_seconds(self.pending_bytes));
        self.lull_seconds + self.piece_seconds * num_left as f32 - backlog
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waits_pauses_and_unwatched_reads_count_as_no_work() {
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        let mut pace = Pace::new(start);
        // The disk reads 10 bytes a second. Four pieces take 2 s each, beside a wait of 7 s.
        pace.begin_op(at(100), false);
        pace.begin_read(at(100), 100);
        pace.end_read(100);
        pace.end_wait(at(103), at(110));
        pace.end_op(at(115), 4);
        assert_eq!((pace.read_seconds(50), pace.idle_seconds(at(115), 3)), (5.0, 6.0));

        pace.begin_op(at(120), true);
        pace.begin_read(at(120), 200);
        let idle = [120, 130, 150].map(|now| pace.idle_seconds(at(now), 3));
        assert_eq!(idle, [-9.0, 1.0, 11.0]);

        pace.end_read(200);
        pace.begin_read(at(500), 10);
        pace.end_read(10);
        pace.end_wait(at(500), at(501));
        assert!((pace.read_seconds(50) - 5.0).abs() < 1e-4);
    }
}
