package tokencontract

import "fmt"

// ExampleT is the cancellationtest.T of an Example, which has no testing.T.
type ExampleT struct{ cleanups []func() }

// Helper does nothing.
func (*ExampleT) Helper() {}

// Fatalf panics.
func (*ExampleT) Fatalf(format string, args ...any) { panic(fmt.Sprintf(format, args...)) }

// Cleanup keeps a function for End.
func (t *ExampleT) Cleanup(cleanup func()) { t.cleanups = append(t.cleanups, cleanup) }

// End calls those functions, last first.
func (t *ExampleT) End() {
	for i := len(t.cleanups) - 1; i >= 0; i-- {
		t.cleanups[i]()
	}
}
