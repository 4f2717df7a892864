use std::collections::VecDeque;
use std::time::{Duration, Instant};

use leat_platform::tokens::is_same;
use parking_lot::Mutex;

use super::Role;
use super::credentials::new_token;

const SESSION_LIFETIME: Duration = Duration::from_secs(12 * 3600);
const MAX_SESSIONS: usize = 64;

/// The console's sessions, newest first. They are kept only in memory, so they end with the
/// process.
#[derive(Default)]
pub(super) struct Sessions(Mutex<VecDeque<(String, Role, Instant)>>);

impl Sessions {
    pub fn open(&self, role: Role) -> String {
        let (token, mut all) = (new_token(), self.0.lock());
        all.truncate(MAX_SESSIONS - 1);
        all.push_front((token.clone(), role, Instant::now()));
        token
    }

    pub fn close_all(&self) {
        self.0.lock().clear();
    }

    pub fn role_of(&self, token: &str) -> Option<Role> {
        let all = self.0.lock();
        all.iter()
            .find(|(known, _, since)| is_same(known, token) && since.elapsed() < SESSION_LIFETIME)
            .map(|(_, role, _)| *role)
    }
}
