//! Lets an adoption ask whether the old cluster's sidecars are alive. One that holds records back
//! writes nothing for up to `max_lag`, so silence alone proves little.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Archive, ObjectState};
use crate::base::Result;
use crate::format::{Document, FileKind};
use crate::store::Condition;

const KEY: &str = "=cluster/liveness.json";

/// How often a sidecar with pending records looks for a question.
pub const LIVENESS_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct Liveness {
    is_asked: bool,
    /// Only ever rises, so that one broker's question does not hide the answer to another's.
    answers: u64,
    last_answered_by: String,
}

impl Document for Liveness {
    const KIND: FileKind = FileKind::LIVENESS;
}

impl Archive {
    /// Returns the number of answers so far, for `liveness_answer_after`.
    pub async fn ask_liveness(&self) -> Result<u64> {
        let ask = |earlier: Option<Liveness>| {
            Ok(Liveness { is_asked: true, ..earlier.unwrap_or_default() })
        };
        Ok(self.update(KEY, ask).await?.answers)
    }

    /// The log dir of the sidecar that answered last, if any has since there were `answers`.
    pub async fn liveness_answer_after(&self, answers: u64) -> Result<Option<String>> {
        let found = self.examine::<Liveness>(KEY).await?;
        Ok(found.sound().filter(|it| it.answers > answers).map(|it| it.last_answered_by.clone()))
    }

    /// Answers an open question, if there is one.
    pub async fn answer_liveness(&self, log_dir: &str) -> Result<()> {
        if let ObjectState::Sound(asked, version) = self.examine::<Liveness>(KEY).await?
            && asked.is_asked
        {
            let answers = asked.answers.saturating_add(1);
            let answer = Liveness { is_asked: false, answers, last_answered_by: log_dir.into() };
            self.write(KEY, &answer, Condition::Unchanged(version)).await?;
        }
        Ok(())
    }
}
