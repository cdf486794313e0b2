// Package testbed runs a real Kubernetes control plane on loopback, with
// stand-ins for what cannot run beside it. A test package starts one, and each
// test takes a cell of its own:
//
//	func TestMain(m *testing.M) { testbed.Main(m, testbed.Options{CRDs: []string{"kubevirt"}}) }
//
//	func TestSomething(t *testing.T) {
//		t.Parallel()
//		cell := testbed.NewCell(t, testbed.CellOptions{})
//		host := cell.Host("some-role")
//		...
//		cell.Eventually("the pod to go", func() error { ... })
//	}
package testbed
