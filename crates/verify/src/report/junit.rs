//! JUnit XML: a test case for each row.

use std::time::Duration;

use quick_junit::{NonSuccessKind, TestCase, TestCaseStatus, TestSuite};

use super::{Row, Status, printable};

pub fn render(rows: &[Row]) -> Result<String, String> {
    let case = |row: &Row| {
        let mut status = match row.status {
            Status::Passed => TestCaseStatus::success(),
            Status::Failed => TestCaseStatus::non_success(NonSuccessKind::Failure),
            Status::Error => TestCaseStatus::non_success(NonSuccessKind::Error),
            Status::Skipped => TestCaseStatus::skipped(),
        };
        status.set_message(printable(&row.message));
        let mut case = TestCase::new(printable(&row.name), status);
        case.set_classname("lockstep").set_time(Duration::try_from_secs_f64(row.seconds).unwrap_or_default());
        if let Some(report) = &row.report {
            case.status.set_description(
                [report.findings(), report.advice.iter().map(|line| printable(line)).collect()].concat().join("\n"),
            );
            case.set_system_out(report.to_string());
        }
        case
    };
    let (mut suite, mut all) = (TestSuite::new("parity"), quick_junit::Report::new("lockstep"));
    suite.add_test_cases(rows.iter().map(case));
    all.add_test_suite(suite).to_string().map_err(|cause| cause.to_string())
}
