//! Keeps time for the disk and the ops, to tell how long either is about to idle.

use std::time::Instant;

/// What remains of a timing's weight after the next.
const FADING: f32 = 0.9;
/// A shorter sleep, for each worker, is not worth waking it again.
const LEAST_REST_SECONDS: f32 = 150e-6;

pub(crate) struct Pace {
    /// Fading sums of the disk's work.
    timed_seconds: f32,
    timed_bytes: f32,
    /// The disk has been at work since then, and has ended so many bytes.
    busy_since: Instant,
    ended_bytes: usize,
    pending_bytes: usize,
    /// Since then, so many threads have been at work on the op in hand. Between ops, it is when
    /// the last one ended.
    mark: Instant,
    num_working: usize,
    /// The op's work before that, added up over threads.
    worked_seconds: f32,
    /// The last op's work for each piece, and the last time between two ops. Both follow the
    /// step's rows, so older ones say little.
    piece_seconds: f32,
    lull_seconds: f32,
    /// The most that have worked at once.
    num_threads: usize,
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
            num_working: 0,
            worked_seconds: 0.0,
            piece_seconds: 0.0,
            lull_seconds: 0.0,
            num_threads: 1,
        }
    }

    /// An op that no guess foretold starts a step, and may follow a pause of any length.
    pub fn begin_op(&mut self, now: Instant, is_foretold: bool) {
        if is_foretold {
            self.lull_seconds = (now - self.mark).as_secs_f32();
        }
        (self.mark, self.worked_seconds) = (now, 0.0);
    }

    /// From now on, so many threads work on the op.
    pub fn employ(&mut self, now: Instant, num_working: usize) {
        self.worked_seconds += (now - self.mark).as_secs_f32() * self.num_working as f32;
        (self.mark, self.num_working) = (now, num_working);
        self.num_threads = self.num_threads.max(num_working);
    }

    pub fn end_op(&mut self, now: Instant, num_pieces: usize) {
        self.employ(now, 0);
        self.piece_seconds = self.worked_seconds / num_pieces.max(1) as f32;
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
    pub fn end_wait(&mut self, now: Instant) {
        self.timed_seconds = self.timed_seconds * FADING + (now - self.busy_since).as_secs_f32();
        self.timed_bytes = self.timed_bytes * FADING + self.ended_bytes as f32;
        (self.busy_since, self.ended_bytes) = (now, 0);
    }

    /// Nothing, until the disk has kept an op waiting.
    pub fn read_seconds(&self, num_bytes: usize) -> f32 {
        self.timed_seconds * num_bytes as f32 / self.timed_bytes.max(1.0)
    }

    /// Until the reads in flight have ended.
    fn backlog_seconds(&self, now: Instant) -> f32 {
        let begun = self.read_seconds(self.ended_bytes + self.pending_bytes);
        let backlog = begun - (now - self.busy_since).as_secs_f32();
        backlog.clamp(0.0, self.read_seconds(self.pending_bytes))
    }

    /// From the end of the reads in flight to the start of the next op, if the one in hand has
    /// `num_left` pieces to compute on. It is negative if they will outlast that.
    pub fn idle_seconds(&self, now: Instant, num_left: usize) -> f32 {
        self.lull_seconds + self.shared_seconds(num_left) - self.backlog_seconds(now)
    }

    /// Whether the disk is so far behind that workers may sleep while one thread takes `num_alone`
    /// pieces, and still have computed `num_shared` more by the time that its reads end.
    pub fn allows_rest(&self, now: Instant, num_alone: usize, num_shared: usize) -> bool {
        let work = self.piece_seconds * num_alone as f32 + self.shared_seconds(num_shared);
        let least = LEAST_REST_SECONDS * (self.num_threads - 1) as f32;
        self.backlog_seconds(now) > work.max(least)
    }

    fn shared_seconds(&self, num_pieces: usize) -> f32 {
        self.piece_seconds * num_pieces as f32 / self.num_threads as f32
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn waits_pauses_and_unwatched_reads_count_as_no_work() {
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        let mut pace = Pace::new(start);
        // The disk reads 10 bytes a second. Four pieces take 2 s each, beside a wait of 7 s.
        pace.begin_op(at(100), false);
        pace.begin_read(at(100), 100);
        pace.employ(at(100), 1);
        pace.employ(at(103), 0);
        pace.end_read(100);
        pace.end_wait(at(110));
        pace.employ(at(110), 1);
        pace.end_op(at(115), 4);
        assert_eq!((pace.read_seconds(50), pace.idle_seconds(at(115), 3)), (5.0, 6.0));

        pace.begin_op(at(120), true);
        pace.begin_read(at(120), 200);
        let idle = [120, 130, 150].map(|now| pace.idle_seconds(at(now), 3));
        assert_eq!(idle, [-9.0, 1.0, 11.0]);

        pace.end_read(200);
        pace.begin_read(at(500), 10);
        pace.end_read(10);
        pace.end_wait(at(501));
        assert!((pace.read_seconds(50) - 5.0).abs() < 1e-4);
    }

    #[test]
    fn workers_rest_only_while_that_delays_nothing() {
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        let mut pace = Pace::new(start);
        pace.begin_read(at(0), 100);
        assert!(!pace.allows_rest(at(0), 0, 0), "the disk has not been timed");
        // The disk reads 10 bytes a second. A piece takes one thread 4 s, and four threads 1 s.
        pace.end_read(100);
        pace.end_wait(at(10));
        pace.employ(at(10), 4);
        pace.employ(at(12), 1);
        pace.end_op(at(16), 3);
        assert!(!pace.allows_rest(at(16), 0, 0), "nothing is being read");

        pace.begin_read(at(20), 105);
        let allows = |(alone, shared)| pace.allows_rest(at(20), alone, shared);
        assert_eq!([(2, 2), (2, 3), (3, 0), (0, 10)].map(allows), [true, false, false, true]);
        let before_end = |micros: u64| at(31) - Duration::from_micros(500_000 + micros);
        assert_eq!([400, 500].map(|it| pace.allows_rest(before_end(it), 0, 0)), [false, true]);
    }
}
