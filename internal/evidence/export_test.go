package evidence

// What format_test.go shares with the other tests.
var SilentNode, NodeLease, StoredAfter, LastRenewal, GoldenV1 = silentNode, nodeLease, storedAfter, lastRenewal, goldenV1
