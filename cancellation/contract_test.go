package cancellation_test

import (
	"testing"

	"github.com/belay-k8s/belay/internal/testsupport/tokencontract"
)

func TestContract(t *testing.T) { tokencontract.Tokens(t, tokencontract.Fake) }

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}
