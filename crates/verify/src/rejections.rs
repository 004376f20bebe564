//! Sets aside the built-in cases that the reference itself does not take. They are never the export's fault.

use lockstep_error::{Error, Result};
use lockstep_interface::Arithmetic;

use crate::cases::Step;
use crate::report::Untried;
use crate::{Case, CaseKind, LiveCheck};

impl LiveCheck<'_> {
    /// Runs the plan's cases one by one, and leaves in it those that the reference takes. Returns their steps.
    pub(crate) fn run_accepted_cases(&mut self) -> Result<Vec<Vec<Step>>> {
        let (mut accepted, mut expected, mut rejected) = (Vec::new(), Vec::new(), Vec::new());
        for mut case in std::mem::take(&mut self.plan.cases) {
            let error = match self.run_case(&mut case, Arithmetic::Single) {
                Ok(steps) => {
                    accepted.push(case);
                    expected.push(steps);
                    continue;
                }
                Err(error) => error,
            };
            // Nothing can be said without the plain case, and the user's own were asked for.
            let can_do_without = !matches!(case.kind, CaseKind::Plain | CaseKind::Text);
            let Some(reason) = error.rejection().filter(|_| can_do_without).map(String::from) else {
                return Err(error.within(format!("with {}", case.name)));
            };
            if case.kind == CaseKind::Longest
                && self.plan.rejected.is_empty()
                && let Some(limit) = self.longest_accepted(&case)?
            {
                let case = format!("over {limit} tokens");
                self.plan.rejected.push(Untried { case, reason, flag: format!("--longest {limit}") });
                self.plan.limit = limit;
                self.plan.make_cases()?;
                return self.run_accepted_cases();
            }
            let kind = if case.kind == CaseKind::Cache { self.kind_that_avoids_generation() } else { case.kind };
            rejected.push(Untried { case: case.name, reason, flag: format!("--skip {kind}") });
        }
        self.plan.cases = accepted;
        self.plan.rejected.extend(rejected);
        Ok(expected)
    }

    /// The case of generation cannot be switched off, but its chunk and its padding can.
    fn kind_that_avoids_generation(&self) -> CaseKind {
        if self.plan.allows(CaseKind::Chunks) { CaseKind::Chunks } else { CaseKind::LeftPadding }
    }

    /// By bisection. Nothing if the length is not what it is rejected for.
    fn longest_accepted(&mut self, case: &Case) -> Result<Option<usize>> {
        if self.plan.has_fixed_length() {
            return Ok(None);
        }
        let (mut accepted, mut rejected) = (0, case.shape[1] + 1);
        while rejected - accepted > 1 {
            let middle = accepted.midpoint(rejected);
            let Some(mut shortened) = case.shortened(middle, self.plan.interface) else { return Ok(None) };
            match self.run_unless_rejected(&mut shortened, Arithmetic::Single)? {
                Some(_) => accepted = middle,
                None => rejected = middle,
            }
        }
        Ok((0 < accepted && accepted < case.shape[1]).then_some(accepted))
    }

    pub(crate) fn run_unless_rejected(&mut self, case: &mut Case, arithmetic: Arithmetic) -> Result<Option<Vec<Step>>> {
        unless_rejected(self.run_case(case, arithmetic))
    }
}

pub fn unless_rejected<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.rejection().is_some() => {
            tracing::info!("{error}");
            Ok(None)
        }
        other => other.map(Some),
    }
}

/// A model that gives NaN, as when it divides by the length of an empty row, has no answer to hold an export to.
pub fn reject_nan<'s>(steps: impl IntoIterator<Item = &'s Step>) -> Result<()> {
    match steps.into_iter().flat_map(|step| &step.outputs).find(|(_, array)| array.has_nan()) {
        Some((name, _)) => {
            Err(Error::input(format!("the reference's {name} holds NaN")).rejecting(format!("its {name} holds NaN")))
        }
        None => Ok(()),
    }
}
