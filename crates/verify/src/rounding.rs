//! Finds out how badly the reference itself rounds: in the first case, and in a row that runs alone.

use lockstep_error::Result;
use lockstep_interface::Arithmetic;

use crate::findings::{Findings, Outcome};
use crate::{Case, LiveCheck};

impl<'a> LiveCheck<'a> {
    pub(crate) fn add_rounding_baseline(&mut self, findings: &mut Findings<'a>) -> Result<()> {
        self.has_rounding_baseline = true;
        if let Some(first) = self.plan.cases.first().cloned() {
            let outcomes = self.own_rounding(findings, first)?;
            findings.set_baselines(&outcomes);
        }
        Ok(())
    }

    /// Where one token is sensitive, its error is in effect one random number, which may be small by luck. Alone, a row
    /// goes through other kernels and draws again. This stops at the first row that rounding still does not explain.
    pub(crate) fn add_rounding_of_rows_alone(
        &mut self,
        findings: &Findings<'a>,
        case: &Case,
        outcomes: &mut [Outcome<'a>],
    ) -> Result<()> {
        let mut tried = Vec::new();
        while let Some(row) = outcomes.iter().find_map(|outcome| findings.first_unexplained_row(outcome)) {
            let can_try = !tried.contains(&row) && self.plan.batch_size().is_none();
            let Some(alone) = case.row(row).filter(|_| can_try) else { break };
            tried.push(row);
            for (outcome, alone) in outcomes.iter_mut().zip(self.own_rounding(findings, alone)?) {
                if let (Ok(found), Ok(alone)) = (&mut outcome.measured, alone.measured)
                    && let Some(rounding) = found.rows.get_mut(row).and_then(|row| row.rounding.as_mut())
                    && let Some(second) = alone.rounding()
                {
                    rounding.reference = rounding.reference.max(second.reference);
                }
            }
        }
        Ok(())
    }

    /// The reference's f32 against its f64. It is empty if the reference rejects either.
    fn own_rounding(&mut self, findings: &Findings<'a>, mut case: Case) -> Result<Vec<Outcome<'a>>> {
        let plain = self.run_unless_rejected(&mut case, Arithmetic::Single)?;
        match plain.zip(self.run_unless_rejected(&mut case, Arithmetic::Double)?) {
            Some((plain, exact)) => self.measure_steps(findings, &case, &plain, &plain, Some(&exact)),
            None => Ok(Vec::new()),
        }
    }
}
