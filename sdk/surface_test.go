package sdk_test

import (
	"reflect"
	"testing"

	"github.com/retryledger/retryledger/sdk"
)

// These types are declared in terms of internal ones, so an edit there could export something for good.
func TestInternalTypesShowNothingThroughThePublicOnes(t *testing.T) {
	option := reflect.TypeFor[sdk.CallOption]()
	for _, public := range []reflect.Type{reflect.TypeFor[sdk.Client](), reflect.TypeFor[sdk.KeyRing](), option} {
		for _, field := range reflect.VisibleFields(public) {
			if field.IsExported() && field.Name != "EmptyCallOption" {
				t.Errorf("%s shows the field %s", public.Name(), field.Name)
			}
		}
	}
	for method := range reflect.PointerTo(option).Methods() {
		t.Errorf("CallOption shows the method %s", method.Name)
	}
}
