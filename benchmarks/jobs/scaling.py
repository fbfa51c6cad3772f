"""Four times the work must take about four times the time."""

from benchmarks.targets import Job, pair, time


def scaling(title, function, count):
    few, many = f"{count:,}", f"{4 * count:,}"
    contenders = pair(f"scaling.{function}", {few: count, many: 4 * count})
    return Job(title, contenders, (time(few, 5, many),))


JOBS = {
    "writes": scaling("Write every other row", "row_writes", 1250),
    "products": scaling("Scale each row", "row_products", 500),
    "averages": scaling("Average with the transpose", "averages", 100),
    "rules": scaling("Rules in a plan", "plan_rules", 1000),
    "policies": scaling("Rules in a policy", "policy_rules", 1000),
    "joins": scaling("Read each part of a concat", "joins", 5000),
}
